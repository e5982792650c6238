// Every element is created here, and a string only ever becomes a text node.

/** @typedef {Node | string | false | 0 | null | undefined} Child */
/** @typedef {(Child | Child[])[]} Children */
/** @typedef {Record<string, string | number>} Attributes */

/** @param {string} id */
export function getElement(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`The page has no element with id ${id}.`);
  return element;
}

/** Falsy children are skipped. @param {Element} element @param {Children} children */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().flatMap((child) => child || []));
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Children} children */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  setChildren(element, ...children);
  return element;
}

/**
 * Create an HTML element, in the hyperscript convention.
 * @template {keyof HTMLElementTagNameMap} Tag @param {Tag} tag @param {Attributes} attributes @param {Children} children
 */
export function h(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

/** @template {keyof SVGElementTagNameMap} Tag @param {Tag} tag @param {Attributes} attributes @param {Children} children */
export function createSvg(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Leaves an equal text alone, and with it the reader's selection. @param {Element} element @param {string} text */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {Child} text */
export const createCaption = (text) => h("div", { class: "dim truncate" }, text && h("bdi", {}, text));

/** @param {string} text */
export const createPlaceholder = (text) => h("p", { class: "empty" }, text);

/** @param {string} status */
export const createBadge = (status) => h("span", { class: `tag ${status}` }, status);

/** @param {string[]} names */
export const createOptions = (names) => names.map((name) => h("option", { value: name }, name));

/** @param {string} label @param {() => unknown} action @param {Attributes} attributes */
export function createButton(label, action, attributes = {}) {
  const button = h("button", { type: "button", ...attributes }, label);
  button.onclick = () => {
    if (button.ariaDisabled !== "true") action();
  };
  return button;
}

/**
 * A button that changes a session. It ignores the second click of a double click and a held key, because the first
 * may have been meant for another button that was in this position.
 * @param {string} label @param {() => unknown} action @param {Attributes} attributes
 */
export function createActionButton(label, action, attributes = {}) {
  const button = createButton(label, action, attributes);
  button.addEventListener("click", (event) => event.detail > 1 && event.stopImmediatePropagation(), { capture: true });
  button.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  return button;
}

/** Unlike `disabled`, this leaves the keyboard focus on the button. @param {Element} button @param {unknown} isEnabled */
export function setEnabled(button, isEnabled) {
  button.ariaDisabled = String(!isEnabled);
}

/** @param {Element} container @param {string} name The `data-name` of the current button. */
export function markCurrentButton(container, name) {
  for (const button of container.querySelectorAll("button")) button.ariaCurrent = String(button.dataset.name === name);
}

/** @typedef {{element: HTMLElement, render?: () => void}} Row */

/** Children that are created once for each key, so that an update disturbs neither focus, selection nor input. */
export class KeyedList {
  /** @type {Map<string | number, Row>} */
  #rows = new Map();

  /** @param {HTMLElement} element */
  constructor(element) {
    this.element = element;
  }

  /** @template T @param {T[]} items @param {(item: T) => string | number} getKey @param {(item: T) => Row} createRow */
  update(items, getKey, createRow) {
    const rows = new Map(items.map((item) => [getKey(item), this.#rows.get(getKey(item)) ?? createRow(item)]));
    for (const [key, row] of this.#rows) {
      if (!rows.has(key)) row.element.remove();
    }
    this.#rows = rows;
    let next = this.element.firstChild;
    for (const row of rows.values()) {
      if (row.element === next) next = next.nextSibling;
      else this.element.insertBefore(row.element, next);
      row.render?.();
    }
  }
}
