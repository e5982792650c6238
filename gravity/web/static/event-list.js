// A scrolling list of events that keeps the reader's position as events arrive or earlier ones are shown.

import { createButton, h, KeyedList, setText } from "./dom.js";

const INITIAL_ROW_COUNT = 150;
const ROW_COUNT_STEP = 600;
const END_TOLERANCE = 40;

/**
 * @typedef {object} EventListOptions
 * @property {string} id
 * @property {string} label
 * @property {() => StoredEvent[]} getEvents
 * @property {(event: StoredEvent) => import("./dom.js").Row} createRow
 * @property {(event: StoredEvent) => boolean} [isPinned] Such an event is shown however early it is.
 * @property {() => boolean} [mayScroll] False while scrolling to the end could move a button under the pointer.
 * @property {import("./dom.js").Row} footer
 */

export class EventList {
  #options;
  #rows;
  #earlierButton;
  #latestButton;
  /** @type {number | null} */
  #firstSeq = null;
  /** The events that were pinned once. They keep their rows. @type {Set<number>} */
  #pinnedSeqs = new Set();
  /** A hidden element has no scroll position, so that is remembered from when it was last visible. */
  #isAtEnd = true;

  /** @param {EventListOptions} options */
  constructor(options) {
    this.#options = options;
    this.#rows = new KeyedList(h("div", { id: options.id, role: "log" }));
    this.#earlierButton = createButton("", () => this.#showEarlier(), { class: "centered" });
    this.#latestButton = createButton("Go to the latest", () => this.#scrollToEnd(), { class: "centered latest" });
    const attributes = { class: "scroll", tabindex: 0, role: "region", "aria-label": options.label };
    const latest = h("div", { class: "latest-anchor" }, this.#latestButton);
    this.element = h("div", attributes, this.#earlierButton, this.#rows.element, options.footer.element, latest);
    this.element.onscroll = () => this.#measurePosition();
    new ResizeObserver(() => this.#isAtEnd && this.#mayScroll() && this.#scrollToEnd()).observe(this.element);
  }

  render() {
    this.#measurePosition();
    const anchor = this.#findAnchor();
    const anchorTop = anchor?.getBoundingClientRect().top ?? 0;
    this.#renderRows();
    if (this.#isAtEnd && this.#mayScroll()) this.#scrollToEnd();
    else if (anchor?.isConnected) this.element.scrollTop += anchor.getBoundingClientRect().top - anchorTop;
    this.#measurePosition();
  }

  /** @param {Element} row */
  scrollToRow(row) {
    row.scrollIntoView({ block: "nearest" });
    this.#measurePosition();
  }

  #mayScroll() {
    return this.#options.mayScroll?.() ?? true;
  }

  #renderRows() {
    const events = this.#options.getEvents();
    this.#firstSeq ??= events.slice(-INITIAL_ROW_COUNT)[0]?.seq ?? null;
    for (const event of events) {
      if (this.#options.isPinned?.(event)) this.#pinnedSeqs.add(event.seq);
    }
    const shown = events.filter(({ seq }) => seq >= (this.#firstSeq ?? 0) || this.#pinnedSeqs.has(seq));
    this.#rows.update(shown, (event) => event.seq, this.#options.createRow);
    this.#earlierButton.hidden = shown.length === events.length;
    setText(this.#earlierButton, `Show earlier (${events.length - shown.length})`);
    this.#options.footer.render?.();
  }

  #showEarlier() {
    const earlier = this.#options.getEvents().filter(({ seq }) => seq < (this.#firstSeq ?? 0));
    this.#firstSeq = earlier.slice(-ROW_COUNT_STEP)[0]?.seq ?? 0;
    this.render();
    this.element.focus({ preventScroll: true });
  }

  /** The row under the pointer, or else the first visible one. */
  #findAnchor() {
    const { top } = this.element.getBoundingClientRect();
    const rows = [...this.#rows.element.children];
    return rows.find((row) => row.matches(":hover")) ?? rows.find((row) => row.getBoundingClientRect().bottom > top);
  }

  #measurePosition() {
    const { scrollHeight, scrollTop, clientHeight } = this.element;
    if (clientHeight) this.#isAtEnd = scrollHeight - scrollTop - clientHeight < END_TOLERANCE;
    this.#latestButton.hidden = this.#isAtEnd;
  }

  #scrollToEnd() {
    this.element.scrollTop = this.element.scrollHeight;
  }
}
