// Values as text.

/** @param {unknown} value */
export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** @param {number} seconds */
export const formatTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });

/** @param {number} seconds */
export function formatTimeOrDate(seconds) {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? formatTime(seconds) : date.toLocaleDateString();
}

/** @param {string} text */
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Keeps a right-to-left name from reordering the text around it. @param {string} text */
export const isolateText = (text) => `\u2068${text}\u2069`;

/** @param {StoredEvent} event */
export const formatActor = (event) => (event.by ? ` by ${event.by}` : "");

/** @param {StoredEvent} event */
export const formatLocation = (event) => (event.location ? ` Raised at ${event.location}.` : "");

/** @param {unknown} error */
export const formatError = (error) => (error instanceof Error ? error.message : String(error));
