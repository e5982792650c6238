// How a value of each JSON Schema type is shown in an input, and read from it.

import { h } from "./dom.js";
import { formatValue } from "./format.js";
import { parseJson } from "./json.js";

/** The message is for the operator, and is shown beside the field. */
export class FieldError extends Error {}

/**
 * @typedef {object} FieldType
 * @property {() => HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} createInput
 * @property {(value: unknown) => string | null} format null if this input cannot show the value exactly.
 * @property {(text: string) => unknown} parse
 */

/** @type {FieldType} */
export const JSON_TYPE = {
  createInput: () => h("textarea", { class: "code", rows: 1, spellcheck: "false", dir: "ltr", placeholder: "JSON" }),
  format: (value) => JSON.stringify(value, null, 2),
  parse(text) {
    try {
      return parseJson(text);
    } catch {
      throw new FieldError('Enter valid JSON, such as ["a", "b"] or {"name": 1}.');
    }
  },
};

/** @param {unknown[]} choices @returns {FieldType} */
function createChoiceType(choices) {
  /** @param {unknown} choice */
  const formatChoice = (choice) => (typeof choice === "boolean" ? ["No", "Yes"][Number(choice)] : formatValue(choice));
  const texts = choices.map((choice) => JSON.stringify(choice));
  const createOptions = () =>
    choices.map((choice, index) => h("option", { value: texts[index] }, formatChoice(choice)));
  return {
    createInput: () => h("select", {}, h("option", { value: "" }, "Choose…"), createOptions()),
    format: (value) => texts.find((text) => text === JSON.stringify(value)) ?? null,
    parse: parseJson,
  };
}

/** @param {Schema} schema @param {number} value */
function checkRange({ minimum, maximum, exclusiveMinimum, exclusiveMaximum }, value) {
  if (value < (minimum ?? -Infinity)) throw new FieldError(`Enter ${minimum} or more.`);
  if (value > (maximum ?? Infinity)) throw new FieldError(`Enter ${maximum} or less.`);
  if (value <= (exclusiveMinimum ?? -Infinity)) throw new FieldError(`Enter more than ${exclusiveMinimum}.`);
  if (value >= (exclusiveMaximum ?? Infinity)) throw new FieldError(`Enter less than ${exclusiveMaximum}.`);
}

/** A comma is refused, because `1,250` has two readings. @param {Schema} schema @returns {FieldType} */
function createNumberType(schema) {
  const isInteger = schema.type === "integer";
  const isDecimal = schema.format === "decimal";
  return {
    createInput: () => h("input", { inputmode: isInteger ? "numeric" : "decimal", dir: "ltr", autocomplete: "off" }),
    format(value) {
      const isNumber = typeof value === "number" || JSON.isRawJSON(value);
      return isNumber || (isDecimal && typeof value === "string") ? formatValue(value) : null;
    },
    parse(text) {
      const digits = text.trim().replace(/^(-?)0+(?=\d)/, "$1");
      if (isInteger && !/^-?\d+$/.test(digits)) throw new FieldError("Enter a whole number, with digits only.");
      if (!/^-?\d+(\.\d+)?$/.test(digits)) {
        throw new FieldError("Enter a number with a point for decimals and no commas, such as 12.50.");
      }
      checkRange(schema, Number(digits));
      return isDecimal ? digits : JSON.rawJSON(digits);
    },
  };
}

/** @param {Schema} schema @returns {FieldType} */
function createTextType({ minLength = 0, maxLength = Infinity }) {
  return {
    createInput: () => h("textarea", { rows: 1, dir: "auto" }),
    format: (value) => (typeof value === "string" ? value : null),
    parse(text) {
      const { length } = [...text];
      if (length < minLength) throw new FieldError(`Enter at least ${minLength} characters.`);
      if (length > maxLength) throw new FieldError(`Enter at most ${maxLength} characters.`);
      return text;
    },
  };
}

/** @param {string} inputType @param {RegExp} pattern @param {(text: string) => string} parse @returns {FieldType} */
function createPickerType(inputType, pattern, parse) {
  return {
    createInput: () => h("input", { type: inputType, step: 1 }),
    format: (value) => (typeof value === "string" && pattern.test(value) ? value : null),
    parse,
  };
}

/** A date and time is entered in the operator's time zone. A given one matches no picker, so its zone stays visible. */
const PICKER_TYPES = new Map([
  ["date", createPickerType("date", /^\d{4}-\d\d-\d\d$/, (text) => text)],
  ["time", createPickerType("time", /^\d\d:\d\d:\d\d$/, (text) => `${text}:00`.slice(0, "00:00:00".length))],
  ["date-time", createPickerType("datetime-local", /(?!)/, (text) => new Date(text).toISOString())],
]);

/** @param {Schema} schema @returns {FieldType[]} */
function listFieldTypes(schema) {
  if (schema.enum) return [createChoiceType(schema.enum)];
  if ("const" in schema) return [createChoiceType([schema.const])];
  if (schema.type === "boolean") return [createChoiceType([true, false])];
  if (schema.type === "integer" || schema.type === "number") return [createNumberType(schema)];
  if (schema.type !== "string") return [];
  const picker = PICKER_TYPES.get(schema.format ?? "");
  return picker ? [picker, createTextType(schema)] : [createTextType(schema)];
}

/** The most specific type that can show `value`. @param {Schema} schema @param {unknown} value */
export function selectFieldType(schema, value) {
  return listFieldTypes(schema).find((type) => value == null || type.format(value) !== null) ?? JSON_TYPE;
}

/**
 * `schema` without its reference, and with an optional type or a decimal as one plain type.
 * @param {Schema} schema @param {Schema} root @returns {Schema & {isNullable: boolean}}
 */
export function simplifySchema(schema, root) {
  /** @param {Schema} item @returns {Schema} */
  const resolveReference = (item) => ({ ...root.$defs?.[item.$ref?.replace("#/$defs/", "") ?? ""], ...item });
  const { anyOf, type, ...common } = resolveReference(schema);
  const alternatives = anyOf?.map(resolveReference) ?? [type].flat().map((name) => ({ type: name }));
  const types = alternatives.filter((item) => item.type !== "null");
  const isNullable = types.length < alternatives.length;
  const isDecimal = types.map((item) => item.type).join() === "number,string";
  if (isDecimal) return { ...types[0], ...common, format: "decimal", isNullable };
  return { ...(types.length === 1 ? types[0] : {}), ...common, isNullable };
}
