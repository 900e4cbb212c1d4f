// Drawing the list of views and classes, the progress and the measured precision.

import { $, NONE, button, counted, fill, h, icon, kbd, named, number, percent } from "./dom.js";
import { classNames, state } from "./state.js";

export const QUEUES = [
  { view: { kind: "next" }, icon: "next", title: "Up next" },
  { view: { kind: "class", name: NONE }, icon: "none", title: "Fits no class" },
  { view: { kind: "wrong" }, icon: "wrong", title: "Likely wrong" },
  { view: { kind: "check" }, icon: "check", title: "Spot check" },
];
export const isCurrent = (view) => view.kind === state.view.kind && view.name === state.view.name;

const total = (field) => state.status.classes.reduce((sum, each) => sum + each[field], 0);
export const keyOf = (place) => (place < 9 ? `${place + 1}` : "");

export function drawSide() {
  const { classes, likely_wrong } = state.status;
  const counts = ({ labelled, guessed }) =>
    h(
      "span.count",
      { title: `${number(labelled)} labelled, ${number(guessed)} guessed` },
      labelled > 0 && [h("b", {}, number(labelled)), " + "],
      number(guessed),
    );
  const link = (view, ...children) =>
    button("button", "open", view, { "aria-current": isCurrent(view) }, ...children);
  const notes = {
    next: h("span.count", {}, number(total("guessed"))),
    class: h("span.count", {}, number(classes.at(-1).guessed)),
    wrong: h("span.count", {}, number(likely_wrong)),
  };
  fill(
    $("#queues"),
    QUEUES.map((each) =>
      link(each.view, icon(each.icon), h("span.name", {}, each.title), notes[each.view.kind]),
    ),
  );
  fill(
    $("#classes"),
    classes
      .slice(0, -1)
      .map((each, place) =>
        link({ kind: "class", name: each.name }, kbd(keyOf(place)), named(each.name), counts(each)),
      ),
  );
}

function duration(seconds) {
  if (seconds < 90) return "a minute";
  return seconds < 5400
    ? `${Math.round(seconds / 60)} minutes`
    : `${Math.round(seconds / 3600)} hours`;
}

export function drawSummary() {
  const { stage, pictures, checked, ready, unreadable, seconds_left, precision, is_learning } =
    state.status;
  const [title, bar, note] = $("#progress").children;
  $("#progress").hidden = stage === "done";
  const titles = {
    checking: `Checking files: ${percent(checked / pictures)}`,
    computing: "Computing features",
    grouping: "Finding bursts",
  };
  const left =
    stage === "computing" && seconds_left ? `, about ${duration(seconds_left)} left` : "";
  fill(title, titles[stage]);
  bar.value = (ready + unreadable) / pictures;
  fill(note, `${number(ready)} of ${number(pictures)} ready${left}`);

  $("#precision").classList.toggle("old", !precision?.is_current);
  if (precision) {
    const [low, high] = [Math.floor(precision.interval[0]), Math.ceil(precision.interval[1])];
    fill(
      $("#precision"),
      h("span", {}, h("b", {}, percent(precision.right / precision.total)), " precision"),
      h("small", {}, `${precision.right} of ${precision.total} random tags right`),
      h("small", {}, `95% interval: ${low} to ${high}%`),
      !precision.is_current && h("small", {}, "From before your last changes"),
    );
  } else {
    fill(
      $("#precision"),
      h("span", {}, "Precision not measured"),
      h("small", {}, "A spot check measures it ", kbd("S")),
    );
  }
  fill(
    $("#totals"),
    h(
      "small",
      {},
      h("b", {}, `${number(total("labelled"))} labelled`),
      ` + ${number(total("guessed"))} guessed`,
    ),
    classNames().length > 0 &&
      h("small", {}, is_learning ? "The model is learning…" : "The model is up to date"),
  );
  $("#unreadable").hidden = !unreadable;
  fill($("#unreadable"), `${counted(unreadable, "file")} cannot be read`);
}
