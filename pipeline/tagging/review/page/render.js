// Drawing the state. Only `drawPage` replaces the images; all else changes in place.

import {
  $,
  CLASSES,
  NO,
  NONE,
  YES,
  button,
  counted,
  fill,
  h,
  icon,
  kbd,
  named,
  number,
  percent,
  score,
  thumbnail,
} from "./dom.js";
import { drawSide, drawSummary, isCurrent, keyOf, queues } from "./sidebar.js";
import {
  allNames,
  answerOf,
  cellOf,
  classNames,
  column,
  confirmable,
  homeView,
  isOnTag,
  isSearch,
  labelOf,
  nameInView,
  state,
  tagNames,
  targets,
} from "./state.js";

const RETRY_IMAGE_MS = 3000;

/** The grids of the class or tag in view, each [title, view]. */
export function tabs() {
  const { kind, name } = state.view;
  if (!isOnTag() && kind !== "class") return [];
  const of = (label, order) => ({ kind: "class", column: state.view.column, name: label, order });
  if (!isOnTag())
    return ["Doubtful", "Surest", "Labelled"].map((t) => [t, of(name, t.toLowerCase())]);
  return [
    ["Doubtful", { kind: "next", column: column() }],
    ["Surest", of(YES, "surest")],
    ["Yes", of(YES, "labelled")],
    ["No", of(NO, "labelled")],
    ["Spot check", { kind: "check", column: column() }],
  ];
}
export const isTab = (view) => ["kind", "name", "order"].every((f) => view[f] === state.view[f]);

/** The first card that has not been in sight yet. In a small window the page scrolls. */
export const firstUnseen = () => $(".card:not(.seen)");

function markSeen() {
  const { top, bottom } = $("main").getBoundingClientRect();
  for (const card of document.querySelectorAll(".card:not(.seen)")) {
    const box = card.getBoundingClientRect();
    const inSight = Math.min(box.bottom, bottom) - Math.max(box.top, top);
    card.classList.toggle("seen", box.height > 0 && inSight > 0.6 * box.height);
  }
}
$("main").addEventListener("scroll", () => firstUnseen() && draw());
window.addEventListener("resize", draw);

export function draw() {
  drawAlerts();
  if (!state.status) return;
  drawSide();
  drawSummary();
  drawTitle();
  state.cards.forEach(drawCard);
  drawEmpty();
  drawSuggestions();
  drawActions();
  markSeen();
  drawConfirm();
  document.dispatchEvent(new Event("drawn"));
}

function imageOf(card) {
  const onerror = ({ target }) => {
    card.isGone = Date.now();
    target.replaceWith(h("div.gone", {}, "Cannot be read"));
    draw();
  };
  // Cropping an upright image or a panorama to the card would hide most of it.
  const onload = ({ target }) => {
    const aspect = target.naturalWidth / target.naturalHeight;
    target.classList.toggle("whole", aspect < 0.9 || aspect > 2);
  };
  card.isGone = 0;
  return h("img", { src: `pictures/${card.id}/small`, alt: "", draggable: false, onload, onerror });
}

export function drawPage() {
  const elements = state.cards.map((card, place) =>
    h(
      "div.card",
      {
        id: `card-${place}`,
        role: "option",
        "data-place": place,
        "data-id": card.id,
        title: card.path,
      },
      imageOf(card),
      h("div.caption"),
      h("div.badges"),
      h("span.tick", {}, icon("done")),
      h("span.zoom", { title: "Larger view (V)" }, icon("zoom")),
    ),
  );
  $("#grid").replaceChildren(...elements);
  $("main").scrollTop = 0;
  draw();
}

function drawCard(card, place) {
  const element = $(`#card-${place}`);
  const unsaved = [CLASSES, ...tagNames(), column()].some((c) =>
    state.unsaved.has(cellOf(card.id, c)),
  );
  const hasFailed = unsaved && Boolean(state.saveError || state.lost);
  const answer = answerOf(card);
  const isLabelled = Boolean(labelOf(card)) && !unsaved;
  if (
    card.isGone &&
    !card.is_unreadable &&
    !state.lost &&
    Date.now() - card.isGone > RETRY_IMAGE_MS
  ) {
    element.querySelector(".gone")?.replaceWith(imageOf(card));
  }
  element.setAttribute("aria-selected", state.selected.has(place));
  element.classList.toggle("cursor", place === state.cursor);
  element.classList.toggle("labelled", isLabelled);
  element.classList.toggle("saving", unsaved && !hasFailed);
  element.classList.toggle("failed", hasFailed);
  element.classList.toggle("no", isOnTag() && answer === NO);
  let note = card.guess && card.confidence !== null ? score(card.confidence) : "";
  if (card.by_burst) note = "as its burst";
  if (isLabelled) note = "";
  if (unsaved) note = hasFailed ? "Not saved" : "Saving";
  const choice = (label, text) =>
    button(
      "button",
      "answer",
      { place, column: column(), label },
      { "aria-pressed": answer === label, tabindex: -1 },
      text,
    );
  const noAnswer = classNames().length ? "No guess yet" : card.path.split("/").at(-1);
  fill(
    element.querySelector(".caption"),
    isLabelled && icon("done"),
    isOnTag()
      ? [choice(YES, "Yes"), choice(NO, "No")]
      : answer
        ? named(answer)
        : h("span.name.none", {}, noAnswer),
    h("span.count", {}, note),
  );
  const isDisputed = state.view.kind === "wrong" && card.guess !== answer;
  const tags = tagNames().filter((tag) => tag !== column() && labelOf(card, tag) === YES);
  fill(
    element.querySelector(".badges"),
    isDisputed && h("span.badge.suggestion", {}, h("span.name", {}, `${card.guess}?`)),
    tags.map((tag) => h("span.badge", {}, icon("tag"), named(tag))),
    card.burst > 1 &&
      h(
        "span.badge",
        { title: `One of a burst of ${card.burst}` },
        icon("burst"),
        number(card.burst),
      ),
  );
}

function drawAlerts() {
  const alert = (text, ...buttons) => h("div", {}, h("span", {}, text), buttons);
  const restart = "If the command has ended, repeat it and open its address. Keep this tab open.";
  const [unsaved, failure] = [
    state.unsaved.size + state.carried.length,
    state.saveError || state.lost,
  ];
  const finish = button("button", "finish", null, {}, "Finish", kbd("F"));
  fill(
    $("#alerts"),
    unsaved > 0 &&
      failure &&
      alert(
        `${counted(unsaved, "decision")} not saved. ${state.lost ? "" : failure}`,
        button("button", "retry", null, {}, "Try again", kbd("T")),
        button("button", "discard", null, {}, "Discard", kbd("U")),
      ),
    state.lost && alert(`${state.lost} What was shown as saved is on disk. ${restart}`),
    !state.lost && state.status?.problems.map((problem) => alert(problem)),
    Object.values(state.finished).map(
      (each) => each.failure && alert(each.failure, finish.cloneNode(true)),
    ),
  );
  const saved = $("#saved");
  saved.classList.toggle("bad", Boolean(unsaved && failure));
  if (unsaved) fill(saved, failure ? "Not saved" : "Saving");
  else if (state.status?.revision)
    fill(
      saved,
      icon("done"),
      h("span.name", {}, "Saved", h("span.wide", {}, ` in ${state.status.file}`)),
    );
  else fill(saved);
  $("#undo").disabled = !state.changes.length;
}

function drawTitle() {
  const { kind, name, like, order = "doubtful" } = state.view;
  const titles = { class: name, text: `“${name}”`, like: "More like this" };
  const title = isOnTag()
    ? column()
    : (titles[kind] ?? queues().find((q) => isCurrent(q.view))?.title);
  const correct = isOnTag() ? "Correct" : "Move";
  const abouts = {
    next: `Doubtful guesses. ${correct} the wrong ones, confirm the rest.`,
    wrong: "Your other labels suggest another class for these.",
    check: `Drawn at random. ${correct} every wrong one, confirm the rest.`,
    text: "The best matches first. Select those that you want to label.",
    like: "The most similar images first. Select those that you want to label.",
    names: "What your images show. An image has one class, and any number of tags.",
    doubtful: "Its most doubtful guesses first.",
    surest: "Its surest guesses first.",
    labelled: "Your labels, the latest first.",
  };
  const isRanked = kind !== "check" && !isSearch();
  const page =
    isRanked && state.cards.length ? `${state.cards.length} of ${number(state.left)}. ` : "";
  const none = kind === "class" && name === NONE ? "These fit none of the classes. " : "";
  document.title = `${title} · Review`;
  fill($("#title"), title);
  fill($("#about"), page + none + abouts[kind === "class" ? order : kind]);
  fill(
    $("#source"),
    isSearch() && button("button", "leave", null, {}, icon("left"), "Back", kbd("B")),
    kind === "like" && thumbnail(like, "The image that these are like"),
  );
  const tool = (action, text, key) => button("button.plain", action, null, {}, text, kbd(key));
  const tab = ([text, view]) =>
    button("button", "open", view, { "aria-pressed": isTab(view) }, text);
  const hasNames = allNames() !== "[]";
  fill(
    $("#tools"),
    tabs().length > 0 && h("div.tabs", {}, tabs().map(tab), kbd("O")),
    nameInView() && [
      tool("rename", "Rename", "R"),
      !isOnTag() && tool("merge", "Merge", "J"),
      tool("remove", "Delete", "D"),
    ],
    isSearch() && button("button", "addTag", null, {}, icon("tag"), "Make this a tag"),
    kind === "names" && [
      button("button", "addClass", null, {}, "Name a class", kbd("C")),
      button("button", "addTag", null, {}, "Name a tag", kbd("K")),
      hasNames && button("button.primary", "home", null, {}, "Start labelling"),
    ],
  );
}

function drawSuggestions() {
  const tile = ([name, share, id]) => {
    const kind = classNames().includes(name) ? "class" : tagNames().includes(name) && "tag";
    const add = (action, text) => button("button", "accept", { action, name }, {}, text);
    return h(
      "div.tile",
      {},
      thumbnail(id, ""),
      h("div", {}, named(name), h("span.count", {}, percent(Math.max(share, 0.01)))),
      kind
        ? h("div.added", {}, icon("done"), `Added as a ${kind}`)
        : h("div", {}, add("add", "+ Class"), add("add tag", "+ Tag")),
    );
  };
  const tiles = state.view.kind === "names" ? state.suggestions.map(tile) : [];
  const old = [...$("#suggestions").children];
  $("#suggestions").hidden = !tiles.length;
  // Equal tiles stay, so that their images do not flicker.
  if (old.length !== tiles.length) $("#suggestions").replaceChildren(...tiles);
  else tiles.forEach((each, n) => each.isEqualNode(old[n]) || old[n].replaceWith(each));
}

function emptyState() {
  const { kind, order } = state.view;
  const { stage, ready, problems } = state.status;
  const go = (view, text) => button("button", "open", view, {}, text);
  const isArriving = stage === "checking" || stage === "computing";
  if (state.pageError)
    return [
      "wrong",
      "This view cannot be shown",
      state.pageError,
      go(homeView(), "Go to the start"),
    ];
  if (state.isLoading) return ["busy", "Loading", ""];
  if (problems.length && (state.isWaiting || !ready))
    return ["wrong", "There are no guesses", "The message above says why."];
  if (!ready && isArriving)
    return ["busy", "Reading the first images", "They appear here as soon as they are ready."];
  if (!ready)
    return [
      "wrong",
      "No image could be read",
      "",
      button("button", "unreadable", null, {}, "See why"),
    ];
  if (state.isWaiting)
    return [
      "busy",
      "The model is catching up",
      "This takes a few seconds, and half a minute on first use.",
    ];
  if (state.earlier.length)
    return ["done", "That was the last page", "", go(state.view, "Start again")];
  if (kind === "wrong")
    return [
      "done",
      "No label looks wrong",
      "Each label is checked by a model that has not seen it.",
    ];
  if (order === "labelled")
    return ["next", "No labels here yet", "Confirm some guesses, or move images here."];
  if (isArriving)
    return ["busy", "Waiting for more images", "They appear here as soon as they are ready."];
  if (kind === "class")
    return [
      "done",
      "No guesses here",
      "You can also search for images, and move them here.",
      go({ ...state.view, order: "labelled" }, "See the labelled ones"),
    ];
  if (kind === "check")
    return [
      "done",
      "There is no guess to check",
      `The model gives no undecided image ${isOnTag() ? "this tag" : "a class"}.`,
    ];
  if (isSearch() || kind === "names") return ["search", "Nothing was found", ""];
  if (state.status.is_learning) return ["busy", "The model is catching up", ""];
  const open = state.status.tags.find((tag) => tag.counts.some((each) => each.guessed));
  if (open)
    return [
      "done",
      isOnTag() ? "This tag is decided" : "Every image has a class",
      "",
      button("button", "openName", open.name, {}, `Go to ${open.name}`),
    ];
  if (isOnTag() && state.status.classes.some((each) => each.guessed))
    return ["done", "This tag is decided", "", go({ kind: "next" }, "Go to Up next")];
  const doubts = state.status.likely_wrong;
  if (doubts)
    return [
      "done",
      "Every image is decided",
      `${counted(doubts, "label")} may be wrong.`,
      go({ kind: "wrong" }, "Go to Likely wrong"),
    ];
  return [
    "done",
    "Every image is decided",
    "",
    button("button.primary", "finish", null, {}, "Finish", kbd("F")),
  ];
}

function drawEmpty() {
  const isEmpty = !state.cards.length;
  $("#grid").hidden = isEmpty;
  $("#empty").hidden = !isEmpty || (state.view.kind === "names" && state.suggestions.length > 0);
  $("#grid").setAttribute("aria-busy", state.isLoading);
  $("#grid").setAttribute("aria-activedescendant", state.cursor < 0 ? "" : `card-${state.cursor}`);
  if (isEmpty) {
    const [symbol, title, text, action] = emptyState();
    fill($("#empty"), icon(symbol), h("h2", {}, title), text && h("p", {}, text), action);
  }
}

function drawActions() {
  const chosen = targets();
  const move = (action, value, key, text) =>
    button("button", action, value, { disabled: !chosen.length }, kbd(key), text);
  const verb = isOnTag() ? "Mark" : "Move";
  const words = [verb, chosen.length || "", isOnTag() ? "as" : "to"].filter(Boolean).join(" ");
  const classes = classNames().slice(0, 9);
  const others = classNames().length - classes.length;
  $("#actions").hidden = !state.cards.length && !state.earlier.length;
  fill(
    $("#chips"),
    h(chosen.length ? "span.target.some" : "span.target", {}, words),
    isOnTag()
      ? [YES, NO].map((label) => move("label", label, label, named(label, column())))
      : [
          classes.map((name, place) => move("label", name, keyOf(place), named(name))),
          classes.length > 0 && move("label", NONE, "0", named(NONE)),
          state.view.kind === "wrong" && move("suggested", null, "Y", "Suggestion"),
          move("pick", null, "M", others ? `${number(others)} more…` : "Class…"),
          move("tag", null, "K", "Tag…"),
        ].flat(),
  );
  $("#back").disabled = !state.earlier.length;
  $("#skip").disabled = !state.cards.length || state.view.kind === "check";
}

function drawConfirm() {
  const [count, isSelection] = [confirmable().length, state.selected.size > 0];
  const isStale = state.names !== allNames();
  const verb = state.view.kind === "wrong" ? "Keep" : "Confirm";
  let text = count ? `${verb} ${count}` : "Next page";
  if (state.asking === "asked") text = `${verb} the other ${count} too?`;
  if (firstUnseen()) text = "Show the rest";
  if (isSelection || isSearch()) text = `${verb} ${count} selected`;
  if (isStale && state.cards.length) text = "Guessing again";
  const confirm = fill($("#confirm"), text, kbd("Enter"));
  confirm.disabled = !state.cards.length || isStale || (!count && (isSelection || isSearch()));
  confirm.classList.toggle("asking", state.asking === "asked");
  confirm.classList.toggle("hushed", state.isHushed);
}
