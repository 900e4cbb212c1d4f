// Turning pages and saving decisions. These run one after another, in the order of the keys.

import { $, counted, toast } from "./dom.js";
import { draw, drawPage, firstUnseen } from "./render.js";
import {
  allNames,
  answerOf,
  call,
  cellOf,
  classNames,
  column,
  confirmable,
  homeView,
  isSearch,
  savedLabel,
  setChanges,
  state,
  thisPage,
} from "./state.js";

const DOUBLE_PRESS_MS = 600;
let queue = Promise.resolve();
let hushTimer;
let step = 0; // numbers the keys and clicks that label, each of which is undone by itself
let isSaveLost = false; // the last save failed for want of a server, and not for its content

/** Run `work` once all earlier work is done. */
export function inTurn(work) {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

/** For a moment, take Enter or a click for the second half of a double press. */
export function hush() {
  state.isHushed = true;
  clearTimeout(hushTimer);
  hushTimer = setTimeout(() => {
    state.isHushed = false;
    draw();
  }, DOUBLE_PRESS_MS);
}

/** Fetch the status and the labels of this page, which another tab may have changed. */
export async function refresh() {
  try {
    state.status = await call("status", { ids: state.cards.map((c) => c.id), column: column() });
    state.lost = "";
  } catch (failure) {
    state.lost = failure.message;
    return draw();
  }
  const view = renamed(state.view);
  if (!view) return loadPage(homeView(), []);
  if (view !== state.view) {
    history.replaceState({ ...history.state, view: (state.view = view) }, "");
    return refresh();
  }
  const { cards, is_learning } = state.status;
  const isStale = state.cards.length > 0 && state.names !== allNames();
  if (isStale && ["check", "wrong"].includes(view.kind)) return loadPage(view, [], true);
  state.cards.forEach((card, place) => {
    const { labels, is_unreadable, guess, confidence, by_burst } = cards[place];
    Object.assign(card, { labels, is_unreadable });
    // A guess among other classes must not be confirmed.
    if (isStale)
      Object.assign(card, is_learning ? { guess: null } : { guess, confidence, by_burst });
  });
  if (isStale && !is_learning) {
    state.names = allNames();
    hush();
  }
  draw();
}

/** `view` in the present names, or null if its class or tag has been deleted. */
function renamed(view) {
  const field = view.column ? "column" : view.kind === "class" && "name";
  const now = new Map(state.status.renamed).get(view[field]);
  if (now === undefined || now === view[field]) return view;
  return now && { ...view, [field]: now };
}

function showPage(page) {
  Object.assign(state, page, { resume: 0, range: null, selected: new Set(), asking: "" });
  state.cursor = Math.min(state.cursor, 0, state.cards.length - 1);
  history.replaceState({ ...history.state, view: state.view }, "");
  $("#phrase").value = state.view.kind === "text" ? state.view.name : "";
  hush();
  drawPage();
  if (document.activeElement === document.body) $("#grid").focus({ preventScroll: true });
}

/** Show the page of `view` that follows the pages `earlier`. `isQuiet` shows no sign of loading. */
export async function loadPage(view, earlier, isQuiet = false) {
  const needsClasses = !view.column && !["text", "like", "names"].includes(view.kind);
  if (needsClasses && state.status && !classNames().length) view = homeView();
  state.isLoading = !isQuiet;
  state.statusOfPage = JSON.stringify(state.status);
  draw();
  const seen = earlier.flatMap((page) => page.cards.map((card) => card.id));
  const asked = view.kind === "names" ? call("suggest") : call("page", { view: { ...view, seen } });
  const page = await asked.catch((failure) => ({ failure }));
  Object.assign(state, { isLoading: false, isWaiting: page.is_waiting });
  state.pageError = page.failure?.message ?? "";
  state.suggestions = page.suggestions ?? [];
  const { cards = [], left = 0 } = page;
  const names = page.is_waiting ? "" : JSON.stringify(page.names);
  if (isQuiet && !cards.length && !state.cards.length && view === state.view) return draw();
  showPage({ view, earlier, cards, left, names });
  if (!isQuiet) await refresh();
}

/** Show a `page` from `thisPage` again. */
export async function returnTo(page) {
  Object.assign(state, { isLoading: false, isWaiting: false, pageError: "" });
  showPage(page);
  await refresh();
}

export const nextPage = () => loadPage(state.view, [...state.earlier, thisPage()]);
export const previousPage = () => state.earlier.length && returnTo(state.earlier.at(-1));

/** Note the label `labelOf(card)` for each of `cards`. It counts as unsaved until `save`. */
export function note(cards, labelOf, inColumn = column(), isWholePage = false) {
  step += 1;
  for (const card of cards) {
    const { id, image } = card;
    const earlier = state.unsaved.get(cellOf(id, inColumn));
    const was = earlier ? earlier.was : savedLabel(card, inColumn);
    const decision = { id, image, column: inColumn, label: labelOf(card), was, isWholePage, step };
    state.unsaved.set(cellOf(id, inColumn), decision);
  }
  keepUnsaved();
}

function keepUnsaved() {
  const decisions = [...state.carried, ...state.unsaved.values()].filter((each) => each.image);
  sessionStorage.setItem(`unsaved ${state.status.id}`, JSON.stringify(decisions));
  draw();
}

/** Send the unsaved decisions, and return whether all of them were taken. */
export async function save() {
  const all = [...state.unsaved.values()];
  const own = all.filter((each) => each.step === Math.min(...all.map((other) => other.step)));
  const decisions = [...state.carried, ...own];
  if (!decisions.length) return true;
  let answer;
  try {
    answer = await call("decide", { decisions, keep: state.view.kind === "wrong" });
  } catch (failure) {
    state.saveError = failure.message;
    isSaveLost = failure.isLost;
    draw();
    return false;
  }
  for (const sent of own) {
    const cell = cellOf(sent.id, sent.column);
    const isTaken = !answer.conflicts.includes(sent.id);
    const [latest, card] = [state.unsaved.get(cell), state.cards.find((c) => c.id === sent.id)];
    if (latest === sent) state.unsaved.delete(cell);
    else if (latest && isTaken) latest.was = sent.label; // decided again meanwhile
    if (card && isTaken) card.labels = { ...card.labels, [sent.column]: sent.label };
  }
  if (state.carried.length) toast(`Saved ${counted(state.carried.length, "earlier decision")}.`);
  Object.assign(state, { saveError: "", carried: [] });
  keepUnsaved();
  remember(answer.change, counted(decisions.length, "decision"), own);
  const { length } = answer.conflicts;
  if (length) toast(`Not saved, as changed elsewhere meanwhile: ${counted(length, "image")}.`);
  if (state.unsaved.size) return (await save()) && !length;
  await refresh();
  return !length;
}

/** Take up the decisions that this tab left unsaved, and tell older tabs the new address. */
export function arrive() {
  const { id } = state.status;
  state.carried = JSON.parse(sessionStorage.getItem(`unsaved ${id}`) ?? "[]");
  localStorage.setItem(`address ${id}`, location.pathname);
}

/** Send what waited for the server. After a restart, go to where another tab has found it. */
export async function reconnect() {
  if (!state.lost) return (state.carried.length || (state.saveError && isSaveLost)) && save();
  const address = localStorage.getItem(`address ${state.status?.id}`);
  if (!address || address === location.pathname) return;
  if (!(await fetch(address).catch(() => null))?.ok) return;
  state.unsaved.clear(); // they are in the session's storage
  location.replace(address);
  await new Promise(() => {});
}

export function discard() {
  returnToImages([...state.unsaved.values()]);
  state.unsaved.clear();
  Object.assign(state, { saveError: "", carried: [] });
  keepUnsaved();
}

/** Whether Enter may confirm the whole page. If not, this says why, or does what comes first. */
function mayConfirmPage() {
  const count = confirmable().length;
  if (state.isHushed) return hush();
  if (isSearch()) return toast("Select the images that you want to label.");
  if (state.names !== allNames()) return toast("The model is catching up.");
  if ([...$("#grid").querySelectorAll("img")].some((image) => !image.complete)) {
    return toast("The images are still loading.");
  }
  if (firstUnseen()) {
    firstUnseen().scrollIntoView({ block: "start" });
    return hush();
  }
  if (state.asking !== "due" || !count) return true;
  state.asking = "asked";
  hush();
}

/** Confirm the selected cards, or else the whole page, which is then turned. */
export function confirm() {
  const { cards, selected, view } = state;
  const isWholePage = !selected.size;
  if (!cards.length || (isWholePage && !mayConfirmPage())) return;
  const confirmed = confirmable();
  if (!isWholePage && !confirmed.length) return toast("The selected images have no open guess.");
  note(confirmed, answerOf, column(), isWholePage);
  if (!isWholePage) moveOn();
  hush();
  state.asking = isWholePage ? "" : "due";
  state.isLoading = isWholePage;
  return inTurn(async () => {
    const isSaved = (await save()) && !state.saveError;
    if (isSaved && isWholePage && state.view === view) await nextPage();
    state.isLoading = false;
    draw();
  });
}

/** Deselect the images that have just been labelled, and put the cursor after them. */
export function moveOn() {
  const last = state.selected.size ? Math.max(...state.selected) : state.cursor;
  state.resume = Math.min(last + 1, state.cards.length - 1);
  if (state.cursor >= 0) state.cursor = state.resume;
  Object.assign(state, { selected: new Set(), range: null });
}

function remember(change, text, decisions = []) {
  const decided = decisions.map(({ id, isWholePage }) => ({ id, isWholePage }));
  setChanges([...state.changes, { change, text, decided, page: decided.length && thisPage() }]);
}

/** Put the cursor or the selection on the images of `decisions`, so that a correction lands there. */
function returnToImages(decisions) {
  const ids = decisions.filter((each) => !each.isWholePage).map((each) => each.id);
  const places = [...state.cards.keys()].filter((place) => ids.includes(state.cards[place].id));
  if (!places.length) return;
  Object.assign(state, { cursor: places[0], range: null });
  state.selected = new Set(places.length > 1 ? places : []);
  $(`#card-${places[0]}`).scrollIntoView({ block: "nearest" });
}

export async function undo() {
  if (state.unsaved.size || state.carried.length) return discard();
  const last = state.changes.at(-1);
  if (!last) return toast("There is nothing to undo.");
  const failure = await call("undo", { change: last.change }).then(
    () => null,
    (error) => error,
  );
  // One that the server refuses would otherwise block all that came before it.
  if (!failure?.isLost) setChanges(state.changes.slice(0, -1));
  toast(failure ? `Not undone: ${last.text}. ${failure.message}` : `Undone: ${last.text}.`);
  if (failure || !last.page) return refresh();
  const ids = (page) => `${page.view.column} ${page.cards.map((card) => card.id)}`;
  await (ids(last.page) === ids(state) ? refresh() : returnTo(last.page));
  returnToImages(last.decided);
  draw();
}

/** Change a class or a tag, and return its name afterwards. */
export function changeName(action, name, to = "") {
  return inTurn(async () => {
    const answer = await call("classes", { action, name, to });
    const verb = { rename: "renaming", merge: "merging", delete: "deleting" }[action] ?? "adding";
    remember(answer.change, `${verb} ${name}`);
    await refresh();
    return answer.name;
  });
}
