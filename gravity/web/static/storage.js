// What the tab keeps across a reload or a new sign-in: the token, drafts and edits.

/** The source of truth, so that a full sessionStorage loses nothing before a reload. @type {Map<string, unknown>} */
const values = new Map();

/** @param {string[]} path */
const formatKey = (path) => JSON.stringify([location.pathname, ...path]);

/** @template T @param {string[]} path @param {T} fallback @returns {T} */
export function loadValue(path, fallback) {
  const key = formatKey(path);
  return values.get(key) ?? JSON.parse(sessionStorage.getItem(key) ?? "null") ?? fallback;
}

/** @param {string[]} path @param {unknown} value null removes it. */
export function saveValue(path, value) {
  const key = formatKey(path);
  values.set(key, value);
  sessionStorage.removeItem(key);
  try {
    if (value !== null) sessionStorage.setItem(key, JSON.stringify(value));
  } catch (error) {
    if (!(error instanceof DOMException)) throw error; // the quota is exceeded
  }
}

export function clearValues() {
  const prefix = formatKey([]).slice(0, -1);
  values.clear();
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith(prefix)) sessionStorage.removeItem(key);
  }
}
