// A form made from a JSON Schema. A field that was not edited gives back exactly the value that it was given.

import { createButton, h, setChildren, setText } from "./dom.js";
import { FieldError, JSON_TYPE, selectFieldType, simplifySchema } from "./field-types.js";
import { formatValue } from "./format.js";
import { isObject } from "./json.js";

/** Deeper objects, as those of a recursive schema, are entered as JSON. */
const MAX_DEPTH = 4;
const LONG_TEXT_LENGTH = 200;
const RAW_KEY = "raw";
let fieldCount = 0;

/** @typedef {Record<string, string>} Edits The text of each edited field, by its key. */
/** @typedef {{schema: Schema, path: string[], value: unknown, isRequired: boolean}} FieldSpec */
/** @typedef {{element: HTMLElement, isBlank: () => boolean, readValue: () => unknown}} Field */

export class SchemaForm {
  element = h("fieldset", { class: "fields" });
  #label;
  #spec;
  #edits;
  #onEdit;
  /** @type {Field} */
  #root;
  /** The function that shows a field's error, by its dotted path. @type {Map<string, (message: string) => void>} */
  #errorSetters = new Map();
  #toggle = createButton("", () => this.#toggleRawJson(), { class: "link" });

  /** @param {string} label @param {Schema} schema @param {unknown} value @param {Edits} edits @param {() => void} onEdit */
  constructor(label, schema, value, edits, onEdit) {
    this.#label = label;
    this.#spec = { schema, path: [], value, isRequired: true };
    this.#edits = edits;
    this.#onEdit = onEdit;
    this.#root = this.#buildFields();
  }

  get isEdited() {
    return Object.keys(this.#edits).some((key) => key !== RAW_KEY);
  }

  /** undefined if a field is invalid. Each error is then shown beside its field. */
  readValue() {
    for (const setError of this.#errorSetters.values()) setError("");
    const value = this.#root.readValue();
    const invalidInput = this.element.querySelector("[aria-invalid=true]");
    if (!(invalidInput instanceof HTMLElement)) return value;
    invalidInput.focus();
    return undefined;
  }

  /** Show the server's `path: reason; path: reason` beside the fields. False if it names none. @param {string} message */
  showErrors(message) {
    const errors = [...message.matchAll(/(?<=[:;.] )([^\s:;]+): (?![^\s:;]+: )([^;]+)/g)];
    const knownErrors = errors.filter(([, path]) => this.#errorSetters.has(path));
    for (const [, path, reason] of knownErrors) this.#errorSetters.get(path)?.(reason);
    return errors.length > 0 && knownErrors.length === errors.length;
  }

  #buildFields() {
    const isRaw = RAW_KEY in this.#edits;
    this.#errorSetters.clear();
    const root = isRaw ? this.#createInputField(this.#spec, JSON_TYPE) : this.#createField(this.#spec);
    setText(this.#toggle, isRaw ? "Back to the form, without these edits" : "Edit as JSON");
    setChildren(this.element, root.element, this.#toggle);
    return root;
  }

  #toggleRawJson() {
    const wasRaw = RAW_KEY in this.#edits;
    const editedValue = !wasRaw && this.isEdited ? this.#root.readValue() : undefined;
    for (const key of Object.keys(this.#edits)) delete this.#edits[key];
    if (!wasRaw) this.#edits[RAW_KEY] = "";
    if (editedValue !== undefined) this.#edits[JSON.stringify([])] = JSON_TYPE.format(editedValue) ?? "";
    this.#root = this.#buildFields();
    this.#toggle.focus();
    this.#onEdit();
  }

  /** @param {FieldSpec} spec @returns {Field} */
  #createField(spec) {
    const schema = simplifySchema(spec.schema, this.#spec.schema);
    const hasObjectValue = spec.value == null || isObject(spec.value);
    const hasFields = schema.properties && hasObjectValue && spec.path.length < MAX_DEPTH;
    return hasFields ? this.#createGroup(spec) : this.#createInputField(spec, selectFieldType(schema, spec.value));
  }

  /** Arguments that the schema lacks get a field too, so that none is hidden. @param {FieldSpec} spec @returns {Field} */
  #createGroup(spec) {
    const { properties = {}, required = [], isNullable } = simplifySchema(spec.schema, this.#spec.schema);
    const schemas = new Map(Object.entries(properties));
    const values = new Map(Object.entries(isObject(spec.value) ? spec.value : {}));
    const names = [...new Set([...schemas.keys(), ...values.keys()])];
    const fields = names.map((name) =>
      this.#createField({
        schema: schemas.get(name) ?? {},
        path: [...spec.path, name],
        value: values.get(name),
        isRequired: required.includes(name),
      }),
    );
    const isOptional = !spec.isRequired || isNullable;
    const legend = spec.path.length && h("legend", {}, spec.path.at(-1), isOptional && createOptionalMark());
    const isBlank = () => fields.every((field) => field.isBlank());
    const readValue = () => {
      if (isOptional && isBlank()) return getBlankValue(spec, isNullable);
      return Object.fromEntries(fields.map((field, index) => [names[index], field.readValue()]));
    };
    const children = fields.map((field) => field.element);
    return {
      element: h("fieldset", { class: legend ? "fields nested" : "fields" }, legend, children),
      isBlank,
      readValue,
    };
  }

  /** @param {FieldSpec} spec @param {import("./field-types.js").FieldType} type @returns {Field} */
  #createInputField(spec, type) {
    const schema = simplifySchema(spec.schema, this.#spec.schema);
    const isOptional = !spec.isRequired || schema.isNullable;
    const key = JSON.stringify(spec.path);
    const input = type.createInput();
    input.value = spec.value == null ? "" : (type.format(spec.value) ?? "");
    const initialText = input.value;
    input.value = this.#edits[key] ?? initialText;
    const { element, setError } = createLabelledField(spec.path.at(-1) ?? this.#label, input, schema, isOptional);
    this.#errorSetters.set(spec.path.join("."), setError);
    input.oninput = () => {
      if (input.value === initialText) delete this.#edits[key];
      else this.#edits[key] = input.value;
      setError("");
      this.#onEdit();
    };
    const isBlank = () => !input.value.trim() && !input.validity.badInput;
    const readValue = () => {
      if (input.value === initialText && spec.value !== undefined && !input.validity.badInput) return spec.value;
      if (isOptional && isBlank()) return getBlankValue(spec, schema.isNullable);
      try {
        if (input.validity.badInput) throw new FieldError("Complete this value.");
        if (isBlank()) throw new FieldError("This is required.");
        return type.parse(input.value);
      } catch (error) {
        if (!(error instanceof FieldError)) throw error;
        return setError(error.message);
      }
    };
    return { element, isBlank, readValue };
  }
}

/** undefined leaves the member out, so that its default applies. @param {FieldSpec} spec @param {boolean} isNullable */
function getBlankValue({ isRequired, value }, isNullable) {
  return isNullable && (isRequired || value !== undefined) ? null : undefined;
}

const createOptionalMark = () => h("span", { class: "dim" }, " (optional)");

/**
 * A long value gets a few lines that scroll, so that it pushes no other argument out of view.
 * @param {string} name @param {HTMLElement & {value: string}} input @param {Schema} schema @param {boolean} isOptional
 */
function createLabelledField(name, input, schema, isOptional) {
  input.id = `field-${++fieldCount}`;
  input.setAttribute("aria-describedby", `${input.id}-error ${input.id}-hint`);
  const isLong = input.value.length > LONG_TEXT_LENGTH || input.value.split("\n").length > 4;
  const hints = [
    schema.description,
    schema.default != null && `Default: ${formatValue(schema.default)}.`,
    isLong && `${input.value.length.toLocaleString()} characters.`,
  ];
  const hint = h("p", { id: `${input.id}-hint`, class: "dim hint", dir: "auto" }, hints.filter(Boolean).join(" "));
  const expander =
    isLong && h("details", { class: "dim" }, h("summary", {}, "Show all"), h("pre", { dir: "auto" }, input.value));
  const error = h("p", { id: `${input.id}-error`, class: "field-error", role: "alert" });
  const label = h("label", { for: input.id }, h("bdi", {}, name), isOptional && createOptionalMark());
  if (expander)
    input.addEventListener("input", () => expander.lastChild?.replaceWith(h("pre", { dir: "auto" }, input.value)));
  /** @param {string} message */
  const setError = (message) => {
    setText(error, message);
    input.ariaInvalid = String(Boolean(message));
  };
  return { element: h("div", { class: "field" }, label, h("div", {}, input, error, hint, expander)), setError };
}
