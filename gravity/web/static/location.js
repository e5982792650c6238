// The URL's fragment, which holds the open session and, in a printed link, the token. A browser never sends it.

/** As JSON, any id can be put in a URL, even one with a lone surrogate. @param {string} sessionId */
export const formatFragment = (sessionId) => `#${new URLSearchParams({ session: JSON.stringify(sessionId) })}`;

const parseFragment = () => new URLSearchParams(location.hash.slice(1));

/** @returns {string | null} */
export function getLinkedSessionId() {
  const text = parseFragment().get("session");
  try {
    return text?.startsWith('"') ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

/** Return the link's token, and remove it from the address bar and the history. */
export function takeLinkedToken() {
  const parameters = parseFragment();
  const token = parameters.get("token");
  parameters.delete("token");
  history.replaceState(null, "", `#${parameters}`);
  return token;
}
