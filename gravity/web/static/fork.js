// The button that copies a session, and opens the copy.

import { generateId } from "./api.js";
import { createActionButton } from "./dom.js";

/**
 * @param {import("./session.js").SessionModel} session @param {import("./command.js").CommandSender} sender
 * @param {import("./session-view.js").OpenSession} openSession
 * @param {number | null} at The message before which the copy ends; null for the whole session.
 */
export function createForkButton(session, sender, openSession, at) {
  // The id keeps an operator's prefix, and is the same for a repeat after a lost response.
  const forkId = `${session.id}-fork-${generateId().slice(0, 8)}`;
  const forkSession = async () => {
    const body = { ...session.reference, fork_id: forkId, at };
    const describeOutcome = () => "Fork again to open the copy. That makes no second one.";
    const isForked = await sender.send({ name: "fork", body, describeOutcome });
    if (isForked && button.isConnected) openSession(forkId);
  };
  const button = createActionButton(at ? "Fork before this" : "Fork", forkSession, at ? { class: "link" } : {});
  return button;
}
