// Calls to the server. URLs are relative, so the page works under any prefix.

import { parseJson } from "./json.js";
import { loadValue } from "./storage.js";

export const TOKEN_PATH = ["token"];
const NO_RESPONSE = 0;

/** Dispatches `unauthorized` when the server refuses the token. */
export const apiEvents = new EventTarget();

export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Whether a command may have taken effect in spite of `error`. @param {unknown} error */
export const isOutcomeUnknown = (error) =>
  hasStatus(error, NO_RESPONSE) || (error instanceof ApiError && error.status >= 500);

/** @param {unknown} error @param {number[]} statuses */
export const hasStatus = (error, ...statuses) => error instanceof ApiError && statuses.includes(error.status);

/** @returns {never} */
function throwNoResponse() {
  throw new ApiError(NO_RESPONSE, "The server does not answer.");
}

/** @param {string} name @param {object} body @param {AbortSignal} [signal] */
async function postJson(name, body, signal) {
  const headers = new Headers({ "Content-Type": "application/json" });
  const token = loadValue(TOKEN_PATH, "");
  if (token) headers.set("Authorization", `Bearer ${token}`);
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  const response = await fetch(`api/${name}`, options).catch(throwNoResponse);
  if (response.ok) return response;
  const isCurrentToken = token === loadValue(TOKEN_PATH, "");
  if (response.status === 401 && isCurrentToken) apiEvents.dispatchEvent(new Event("unauthorized"));
  const { error: message } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, message ?? `The server answered with status ${response.status}.`);
}

/** @template {keyof Responses} Name @param {Name} name @param {object} body @returns {Promise<Responses[Name]>} */
export async function callApi(name, body = {}) {
  const response = await postJson(name, body);
  return /** @type {Responses[Name]} */ (parseJson(await response.text().catch(throwNoResponse)));
}

/** @param {string | null} session @param {AbortSignal} signal @returns {AsyncGenerator<Update>} */
export async function* streamUpdates(session, signal) {
  const { body } = await postJson("watch", { session }, signal);
  const reader = (body ?? throwNoResponse()).pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (;;) {
    const chunk = await reader.read().catch(throwNoResponse);
    if (chunk.done) return;
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

export function generateId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * A function that runs `load` once at a time. Its promise settles after a run that began after the call.
 * @param {() => Promise<void>} load
 */
export function serializeLoads(load) {
  let latest = Promise.resolve();
  let isQueued = false;
  const runLoad = () => {
    isQueued = false;
    return load();
  };
  return () => {
    if (!isQueued) latest = latest.then(runLoad, runLoad);
    isQueued = true;
    return latest;
  };
}
