// The dialogs: choosing and naming a class or tag, the larger view, finishing, and the keys.

import { hush } from "./actions.js";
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
  score,
  shown,
} from "./dom.js";
import { expectBack } from "./history.js";
import { draw } from "./render.js";
import { call, cellOf, classNames, column, labelOf, state, tagNames } from "./state.js";

const sheet = $("#sheet");
const viewer = $("#viewer");

function show(title, children, isWide = false) {
  const close = h("button", { type: "button", "data-close": "" }, "Close", kbd("Esc"));
  const heading = h("div.heading", {}, h("h2", { id: "sheet-title" }, title), close);
  sheet.classList.toggle("wide", isWide);
  sheet.replaceChildren(h("div", {}, heading, children));
  expectBack();
  if (!sheet.open) sheet.showModal();
  sheet.querySelector("input, .primary")?.focus();
}

/** A form whose `submit` may fail. Its message then stays in the dialog, beside what was typed. */
function form(submit, ...children) {
  const error = h("p.error", { role: "alert" });
  let isBusy = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    try {
      await submit();
      if (element.isConnected) sheet.close(); // unless it has led to another dialog
      state.asking = "due";
      hush();
      draw();
    } catch (failure) {
      fill(error, failure.message);
    }
    isBusy = false;
  }
  const element = h("form", { onsubmit }, children[0], error, children.slice(1));
  return element;
}

const textField = (label, value = "") =>
  h("input", { type: "text", "aria-label": label, value, autocomplete: "off", maxlength: 200 });
const submitButton = (text) => h("button.primary", {}, text, kbd("Enter"));

export function askName(title, verb, value, submit) {
  const input = textField("Name", value);
  const hint = h("p", {}, "The model reads the name, so plain English words work best.");
  show(
    title,
    form(() => submit(input.value), input, hint, submitButton(verb)),
  );
  input.select();
}

export function askToConfirm(title, text, verb, submit) {
  const element = form(submit, h("p", {}, text), submitButton(verb));
  const ignoreDoublePress = (event) => {
    if (!state.isHushed) return;
    event.preventDefault();
    hush();
  };
  element.querySelector("button").addEventListener("click", ignoreDoublePress);
  hush();
  show(title, element);
}

/**
 * Choose one of `names`, each a `kind`, by typing. With `create`, a new name may be typed.
 * Enter then takes a name that merely has a word like the typed one only after an arrow key.
 */
export function pickName(title, kind, names, choose, create) {
  const input = textField(kind);
  const list = h("div.options", { role: "listbox", id: "options" });
  let options = [];
  let place = -1;
  const submit = async () => {
    if (!options[place]) throw new Error("Choose one with the arrow keys, or type its whole name.");
    await options[place].run();
  };
  const element = form(submit, input, list);
  const plain = (name) =>
    name
      .toLowerCase()
      .replace(/[\s_/-]+/g, " ")
      .trim();

  function find() {
    const typed = plain(input.value);
    const rank = (name) =>
      plain(name) === typed ? 0 : ` ${plain(name)}`.includes(` ${typed}`) ? 1 : 2;
    const found = names
      .filter((name) => plain(name).includes(typed))
      .sort((a, b) => rank(a) - rank(b));
    const best = found.length ? rank(found[0]) : 2;
    options = found.map((name) => ({ text: named(name), run: () => choose(name) }));
    if (create && typed && best > 0) {
      const text = `New ${kind} “${input.value.trim()}”`;
      options.splice(best === 2 ? 0 : options.length, 0, { text, run: () => create(input.value) });
    }
    place = typed && !(create && best === 1) ? 0 : -1;
    update();
  }

  function update() {
    const rows = options.map(({ text }, n) => {
      const onclick = () => {
        place = n;
        element.requestSubmit();
      };
      return h(
        "div",
        { role: "option", id: `option-${n}`, "aria-selected": n === place, onclick },
        text,
      );
    });
    const none = !create && h("p", {}, "None has such a name.");
    list.replaceChildren(...(rows.length || !none ? rows : [none]));
    input.setAttribute("aria-activedescendant", `option-${place}`);
    rows[place]?.scrollIntoView({ block: "nearest" });
  }

  input.placeholder = create ? `Type a ${kind}, or a new name` : `Type a ${kind}`;
  input.setAttribute("aria-controls", "options");
  input.oninput = find;
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    place = Math.max(0, Math.min(place + step, options.length - 1));
    update();
  };
  find();
  show(title, element);
}

export function showUnreadable() {
  const { unreadable, examples } = state.status;
  const rows = examples.map(([path, reason]) => h("p", {}, h("code", {}, path), `: ${reason}`));
  const rest =
    unreadable > rows.length &&
    h("p", {}, "The tags file gives the reason for each of the others.");
  show(
    `${counted(unreadable, "file")} cannot be read`,
    [h("p", {}, "They are tried again every few seconds."), ...rows, rest],
    true,
  );
}

/** `groups` has a list of [keys, text] for each heading. */
export function showKeys(groups) {
  const row = ([keys, text]) => h("div", {}, h("span", {}, text), keys.split(" ").map(kbd));
  const sections = Object.entries(groups).map(([title, rows]) =>
    h("section", {}, h("h3", {}, title), rows.map(row)),
  );
  show("Keys", h("div.keys", {}, sections), true);
}

export function showFinish() {
  const { file, outputs, pictures, ready, unreadable } = state.status;
  const code = (text) => h("code", {}, text);

  /** `report` gives an answer's {text, problems}. They outlast the dialog. */
  function step(what, title, about, verb, report) {
    async function onclick() {
      if (state.finished[what]?.isBusy) return;
      state.finished[what] = { isBusy: true };
      draw();
      state.finished[what] = await call("finish", { what }).then(report, ({ message }) => ({
        failure: `${verb} failed. ${message}`,
      }));
      draw();
    }
    const spec = what === "keywords" ? "button" : "button.primary";
    const words = h("div", {}, h("b", {}, title), h("p", {}, about), h("div", { role: "status" }));
    return h(
      "div.step",
      { "data-what": what, "data-verb": verb },
      words,
      h(spec, { onclick }, verb),
    );
  }

  const listed = (counts, words = {}) =>
    Object.entries(counts)
      .filter(([, n]) => n)
      .map(([key, n]) => `${number(n)} ${words[key] ?? key}`)
      .join(", ");
  const sources = {
    person: "from you",
    burst: "from their bursts",
    model: "from the model",
    "": "with no answer",
  };
  const waiting = pictures - ready - unreadable;
  show(
    "Finish",
    [
      h(
        "p",
        {},
        "Your labels are in ",
        code(file),
        ", which ",
        code("pipeline run --dataset"),
        " takes. You can go on labelling afterwards.",
      ),
      state.unsaved.size > 0 &&
        h("p.warning", {}, "Some decisions are not saved, and will be left out."),
      waiting > 0 &&
        h(
          "p.warning",
          {},
          `Features are missing for ${counted(waiting, "image")}. Only your labels apply to those.`,
        ),
      step(
        "tags",
        "Tags",
        ["A row for every image in ", code(outputs.tags), ". Your label always beats the model's."],
        "Write tags",
        (counts) => ({ text: `Written: ${listed(counts, sources)}.` }),
      ),
      step(
        "model",
        "Model",
        [
          code(outputs.model),
          ", which tags new images through ",
          code("pipeline predict --model"),
          ".",
        ],
        "Export model",
        ({ calibrated_on: count }) => ({
          text: count
            ? `Exported, and calibrated on ${counted(count, "random image")}.`
            : "Exported, uncalibrated. Spot checks calibrate it.",
        }),
      ),
      step(
        "keywords",
        "Keywords",
        "An XMP sidecar beside each image, for photo programs. The images are not changed.",
        "Write sidecars",
        ({ counts, problems }) => ({
          text: `Sidecars: ${listed(counts) || "none"}.`,
          problems,
          failure:
            problems.length > 0 && `${counted(problems.length, "sidecar")} could not be updated.`,
        }),
      ),
    ],
    true,
  );
  drawFinish();
}

function drawFinish() {
  for (const step of sheet.querySelectorAll(".step")) {
    const { isBusy, text, failure, problems = [] } = state.finished[step.dataset.what] ?? {};
    fill(step.querySelector("button"), isBusy ? [icon("busy"), "Writing"] : step.dataset.verb);
    fill(
      step.querySelector("[role=status]"),
      text && h(failure ? "p" : "p.good", {}, text),
      failure && h("p.error", {}, failure),
      problems.length > 0 && h("pre", {}, problems.join("\n")),
    );
  }
}

let viewed = null; // the card in the larger view, and its scores once they are known

export function showViewer() {
  viewed = null;
  expectBack();
  viewer.showModal();
  viewer.focus();
  drawViewer();
}

function drawViewer() {
  const card = state.cards[state.cursor];
  if (!viewer.open) return;
  if (!card) return viewer.close();
  if (viewed?.card !== card) {
    const mine = (viewed = { card, classes: [], tags: [] });
    const onerror = ({ target }) =>
      target.replaceWith(h("div.gone", {}, "This file cannot be read."));
    $(".stage").replaceChildren(
      h("img", { src: `pictures/${card.id}/large`, alt: card.path, onerror }),
    );
    call("scores", { id: card.id }).then(
      (scores) => {
        Object.assign(mine, scores);
        drawViewer();
      },
      () => {},
    ); // the status line reports a server that has gone
  }
  const title = viewer.querySelector("h2");
  const label = labelOf(card);
  if ([CLASSES, ...tagNames()].some((each) => state.unsaved.has(cellOf(card.id, each)))) {
    fill(title, state.saveError || state.lost ? h("span.error", {}, "Not saved") : "Saving");
  } else if (label) {
    fill(title, h("span.labelled", {}, icon("done"), ` ${shown(label, column())}`));
  } else {
    fill(title, card.guess ? `${shown(card.guess, column())}?` : "No guess");
  }
  fill($(".path"), card.path);
  // A second click on a label removes it.
  const choice = (spec, inColumn, value, ...children) => {
    const isGiven = labelOf(card, inColumn) === value;
    const answer = { place: state.cursor, column: inColumn, label: isGiven ? null : value };
    return button(spec, "answer", answer, { "aria-pressed": isGiven }, ...children);
  };
  const classes = new Map(
    viewed.classes.filter(([name]) => [...classNames(), NONE].includes(name)),
  );
  if (labelOf(card, CLASSES) && !classes.has(labelOf(card, CLASSES)))
    classes.set(labelOf(card, CLASSES), 0);
  fill(
    $(".scores"),
    classes.size > 0 && h("h3", {}, "Class"),
    [...classes].map(([name, value]) =>
      choice(
        "button.plain",
        CLASSES,
        name,
        named(name),
        h("span.count", {}, score(value)),
        h("progress", { value }),
      ),
    ),
  );
  const scores = new Map(viewed.tags);
  fill(
    $(".answers"),
    tagNames().length > 0 && h("h3", {}, "Tags"),
    tagNames().map((tag) =>
      h(
        "div",
        { "data-tag": tag },
        named(tag),
        h("span.count", {}, scores.has(tag) && score(scores.get(tag))),
        choice("button", tag, YES, "Yes"),
        choice("button", tag, NO, "No"),
      ),
    ),
  );
  const action = (name, value, text, key) => button("button", name, value, {}, text, kbd(key));
  fill(
    $(".buttons"),
    action("step", -1, "Previous", "←"),
    action("step", 1, "Next", "→"),
    action("pick", null, "Class…", "M"),
    action("tag", null, "Tag…", "K"),
    action("like", null, "More like this", "L"),
    action("label", null, "No label", "X"),
    button("button.primary", "confirm", null, {}, label ? "Keep" : "Confirm", kbd("Enter")),
  );
}

document.addEventListener("drawn", drawViewer);
document.addEventListener("drawn", drawFinish);
for (const dialog of [sheet, viewer]) {
  dialog.addEventListener("click", ({ target }) => {
    if (target.closest("[data-close]")) dialog.close();
  });
  dialog.addEventListener("pointerdown", ({ target }) => target === dialog && dialog.close());
}
