// JSON in which a number keeps its digits, as an account id beyond the range of a double must.

/** @param {string} _key @param {unknown} value @param {{source: string}} [context] */
function keepLargeNumber(_key, value, context) {
  const isUnsafe = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return isUnsafe && context ? JSON.rawJSON(context.source) : value;
}

/** @param {string} text @returns {unknown} */
export function parseJson(text) {
  const mayHaveLargeNumber = /[\s:,[]-?\d{16}|^-?\d{16}/.test(text);
  return JSON.parse(text, mayHaveLargeNumber ? keepLargeNumber : undefined);
}

/** @param {unknown} value @returns {value is Record<string, unknown>} */
export function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON(value);
}
