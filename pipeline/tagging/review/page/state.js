// What the page knows, and its calls to the server.

import { CLASSES, NO, NONE, YES } from "./dom.js";

const PATIENCE_MS = 8000;
const SLOW_CALLS = { page: 300_000, suggest: 300_000, finish: 86_400_000 }; // they may load a model

export const state = {
  status: null, // the server's latest
  view: { kind: "next" },
  cards: [], // they stay in their places until the user turns the page
  names: "", // the classes and tags that their guesses were made for
  left: 0, // images in the view, from this page on
  earlier: [], // the earlier pages of this view, each from `thisPage`
  suggestions: [],
  isLoading: true,
  isWaiting: false, // for the model
  statusOfPage: "", // from before it was asked for, so that no later change is missed
  pageError: "",
  selected: new Set(), // positions in `cards`
  cursor: -1, // the position that the keyboard is at
  resume: 0, // where the cursor appears
  range: null, // {anchor, base}: where a range starts, and what was selected before it
  isHushed: false, // just after a press or a new page, when Enter cannot mean the whole page
  asking: "", // "due" if the next Enter may be a repeated one, and "asked" once it came
  unsaved: new Map(), // decisions by `cellOf`, until the server has them on disk
  carried: [], // those from before a reload or a restart, whose image numbers may differ
  saveError: "",
  lost: "", // why the server does not answer
  finished: {}, // how each of the outputs went
  changes: JSON.parse(sessionStorage.getItem(location.pathname) ?? "[]"), // this tab's, for undo
};

export const classNames = () => state.status?.classes.slice(0, -1).map((each) => each.name) ?? [];
export const tagNames = () => state.status?.tags.map((each) => each.name) ?? [];
export const allNames = () => JSON.stringify([...classNames(), ...tagNames()]);

/** The column of the labels file that the view is about: that of the classes, or a tag. */
export const column = () => state.view.column ?? CLASSES;
export const isOnTag = () => column() !== CLASSES;
export const isSearch = () => ["text", "like"].includes(state.view.kind);
export const cellOf = (id, inColumn) => `${id} ${inColumn}`;

/** The person's latest label for `card`, saved or not. */
export function labelOf(card, inColumn = column()) {
  const unsaved = state.unsaved.get(cellOf(card.id, inColumn));
  return unsaved ? unsaved.label : savedLabel(card, inColumn);
}
export const savedLabel = (card, inColumn) =>
  Object.hasOwn(card.labels, inColumn) ? card.labels[inColumn] : null;

/** What `card` says: its label, or else the guess. */
export const answerOf = (card) => labelOf(card) ?? card.guess;

/** The view that a class or tag opens on: its guesses, or its labels if it has only those. */
export function viewOf(name) {
  const tag = state.status.tags.find((each) => each.name === name);
  const counts = tag?.counts ?? state.status.classes.filter((each) => each.name === name);
  const isDone = counts.every((each) => !each.guessed) && counts.some((each) => each.labelled);
  if (!tag) return { kind: "class", name, order: isDone ? "labelled" : "doubtful" };
  if (!isDone) return { kind: "next", column: name };
  return { kind: "class", column: name, name: counts[0].labelled ? YES : NO, order: "labelled" };
}

export function homeView() {
  if (classNames().length) return { kind: "next" };
  return tagNames().length ? viewOf(tagNames()[0]) : { kind: "names" };
}

/** The class or tag whose grid is shown, if any. */
export function nameInView() {
  const { kind, name } = state.view;
  return isOnTag() ? column() : kind === "class" && name !== NONE ? name : null;
}

export function thisPage() {
  const { view, cards, names, left, earlier } = state;
  return { view, cards, names, left, earlier };
}

/** The cards that a label goes to: the selected ones, or else the one at the cursor. */
export function targets() {
  const places = state.selected.size ? [...state.selected] : [state.cursor];
  return places.map((place) => state.cards[place]).filter(Boolean);
}

/** The cards that Enter confirms: the selected ones, or else the page's, unless it is a search. */
export function confirmable() {
  const cards = state.selected.size ? targets() : isSearch() ? [] : state.cards;
  const isOpen = state.view.kind === "wrong" ? labelOf : (card) => card.guess && !labelOf(card);
  const isFree = (card) => !card.isGone && !state.unsaved.has(cellOf(card.id, column()));
  return cards.filter((card) => isOpen(card) && isFree(card));
}

export function setChanges(changes) {
  state.changes = changes.slice(-200);
  const withoutEarlier = (key, value) => (key === "earlier" ? [] : value);
  sessionStorage.setItem(location.pathname, JSON.stringify(state.changes, withoutEarlier));
}

/** The answer to the call `name`. A failure's message is for the user. */
export async function call(name, fields = {}) {
  const lost = (message) => Object.assign(new Error(message), { isLost: true });
  const aborter = new AbortController();
  const timer = setTimeout(() => aborter.abort(), SLOW_CALLS[name] ?? PATIENCE_MS);
  const request = { method: "POST", body: JSON.stringify(fields), signal: aborter.signal };
  const response = await fetch(`api/${name}`, request).catch(() => null);
  const answer = await response?.json().catch(() => null);
  clearTimeout(timer);
  if (!response || aborter.signal.aborted) throw lost("The server does not answer.");
  if (response.status === 403) throw lost("The server was started again, at a new address.");
  if (!answer || answer.error)
    throw new Error(answer?.error ?? "The server failed: see its terminal.");
  return answer;
}
