// Start-up, signing in and out, and navigation.

import { apiEvents, callApi, generateId, hasStatus, TOKEN_PATH } from "./api.js";
import { Connection } from "./connection.js";
import { getElement, markCurrentButton, setChildren, setText } from "./dom.js";
import { formatError } from "./format.js";
import { ListsView } from "./lists.js";
import { formatFragment, getLinkedSessionId, takeLinkedToken } from "./location.js";
import { SessionModel } from "./session.js";
import { SessionView } from "./session-view.js";
import { clearValues, loadValue, saveValue } from "./storage.js";

const START_RETRY_DELAY_MS = 3000;
const LAST_SESSION_PATH = ["last-session"];

/** What the page shows to a signed-in operator. @type {{team: TeamInfo, lists: ListsView, view?: SessionView} | null} */
let page = null;
let startTimer = 0;
const connection = new Connection(async () => page?.lists.load());
const tokenInput = /** @type {HTMLInputElement} */ (getElement("token"));

/** On a narrow screen, only this pane is shown. @param {string} name */
function showPane(name) {
  document.body.dataset.pane = name;
  markCurrentButton(getElement("panes"), name);
}

/** @type {import("./session-view.js").OpenSession} */
async function openSession(id, { mayCreate = false, requestId = "", mustReload = false } = {}) {
  if (!page) return;
  if (location.hash !== formatFragment(id)) history.pushState(null, "", formatFragment(id));
  saveValue(LAST_SESSION_PATH, id);
  if (mayCreate) saveValue(["new-session"], id);
  showPane("chat");
  const isOpen = page.view?.session.id === id && !(requestId && page.view.session.presence === "gone");
  if (!page.view || !isOpen || mustReload) {
    const session = new SessionModel(id, id === loadValue(["new-session"], null));
    page.view = new SessionView(session, page.team, openSession);
  }
  const { view } = page;
  page.lists.markCurrent(id);
  connection.start(view.session);
  await view.session.load().catch(() => connection.reportFailure());
  if (view.session.events.length && id === loadValue(["new-session"], null)) saveValue(["new-session"], null);
  if (view !== page?.view) return;
  if (requestId) view.revealRequest(requestId);
  else if (mayCreate) view.composer.focus();
}

/** The views stay, hidden, so that the operator finds their work again. @param {string} message */
function showSignIn(message) {
  connection.stop();
  document.body.dataset.state = "signed-out";
  setText(getElement("login-error"), message);
  tokenInput.focus();
}

function signOut() {
  clearValues();
  page = null;
  for (const id of ["list", "chat", "detail"]) setChildren(getElement(id));
  showSignIn("");
}

/** @param {TeamInfo} team */
function showTeam(team) {
  if (!page || JSON.stringify(team) !== JSON.stringify(page.team)) {
    page = { team, lists: new ListsView(team, openSession, () => connection.reportFailure()) };
    setChildren(getElement("list"), page.lists.element);
  }
  const storage = team.durable ? "stored sessions" : "in memory, lost when the server stops";
  setText(getElement("about"), `${team.operator} · ${storage}`);
  getElement("sign-out").hidden = !loadValue(TOKEN_PATH, "");
  document.body.dataset.state = "signed-in";
}

/** @param {string | null} token null keeps the one that the tab has. */
async function startPage(token) {
  clearTimeout(startTimer);
  // Any other character is not valid in an HTTP header.
  if (token && !/^[!-~]+$/.test(token))
    return showSignIn("That is not a token: it has a space or a non-ASCII character.");
  if (token) saveValue(TOKEN_PATH, token);
  try {
    const team = await callApi("team");
    const knownId = getLinkedSessionId() ?? loadValue(LAST_SESSION_PATH, null);
    const storedId = knownId ?? (await callApi("sessions")).rows.at(0)?.id;
    const id = storedId ?? team.prefix + generateId();
    showTeam(team);
    history.replaceState(null, "", formatFragment(id));
    openSession(id, { mayCreate: storedId === undefined });
  } catch (error) {
    if (hasStatus(error, 403)) showSignIn(formatError(error));
    if (hasStatus(error, 401, 403)) return;
    setText(getElement("notice"), `${formatError(error)} Trying again.`);
    startTimer = setTimeout(() => startPage(null), START_RETRY_DELAY_MS);
  }
}

apiEvents.addEventListener("unauthorized", () => {
  showSignIn(
    loadValue(TOKEN_PATH, "") && "The server does not accept the token. It may have restarted with a new one.",
  );
});
getElement("login").onsubmit = (event) => {
  event.preventDefault();
  startPage(tokenInput.value.trim());
  tokenInput.value = "";
};
getElement("sign-out").onclick = signOut;
getElement("new").onclick = () => page && openSession(page.team.prefix + generateId(), { mayCreate: true });
getElement("skip").onclick = () => {
  showPane("chat");
  getElement("chat").focus();
};
for (const button of getElement("panes").querySelectorAll("button")) {
  button.onclick = () => showPane(button.dataset.name ?? "");
}
addEventListener("hashchange", () => startPage(takeLinkedToken()));
startPage(takeLinkedToken());
