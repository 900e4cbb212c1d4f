// Building the page's elements. Strings always become text nodes, so no name is read as markup.

export const CLASSES = "label"; // their column in the labels file; that of a tag has its name
export const [NONE, YES, NO] = ["unknown", "1", "0"];
export const $ = (selector) => document.querySelector(selector);

/** An element, such as h("p.note", {title: "..."}, "text"). Children that are falsy are left out. */
export function h(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || name === "disabled") element[name] = value;
    else element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

/** Give `element` these children. Equal ones are left alone, so that a click on them still lands. */
export function fill(element, ...children) {
  const nodes = children
    .flat(2)
    .filter(Boolean)
    .map((c) => (c instanceof Node ? c : new Text(c)));
  const old = [...element.childNodes];
  if (old.length === nodes.length && old.every((node, n) => node.isEqualNode(nodes[n]))) {
    return element;
  }
  const focused = old.indexOf(document.activeElement);
  element.replaceChildren(...nodes);
  nodes[focused]?.focus?.();
  return element;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#i-${name}`);
  if (name === "busy") svg.classList.add("busy");
  svg.append(use);
  return svg;
}

/** A button that calls the action `name` of main.js with `value`. */
export function button(spec, name, value, attributes, ...children) {
  const data = { "data-do": name, "data-value": JSON.stringify(value ?? null) };
  return h(spec, { type: "button", ...data, ...attributes }, ...children);
}

export const kbd = (key) => h("kbd", {}, key);
export const shown = (label, column) =>
  column === CLASSES ? label : label === YES ? column : `not ${column}`;
export const named = (label, column = CLASSES) =>
  h(
    label === (column === CLASSES ? NONE : NO) ? "span.name.none" : "span.name",
    {},
    shown(label, column),
  );
// As a lazy one, a copy that `fill` finds equal and drops is never fetched.
export const thumbnail = (id, alt) =>
  h("img", { loading: "lazy", src: `pictures/${id}/small`, alt });
export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const score = (probability) => percent(Math.min(probability, 0.99)); // a guess is never sure

let toastTimer;
export function toast(text) {
  $("#toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("#toast").replaceChildren(), 1500 + 40 * text.length);
}
