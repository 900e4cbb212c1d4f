// What the page knows, and its calls to the server.

export const state = {
  status: null, // the server's latest
  view: { kind: "next" },
  cards: [], // they stay in their places until the user turns the page
  left: 0, // pictures in the view, from this page on
  earlier: [], // the earlier pages of this view, each {cards, left}
  isLoading: true,
  isWaiting: false, // for the model
  pageError: "",
  selected: new Set(), // positions in `cards`
  cursor: -1, // the position that the keyboard is at
  anchor: 0, // where a range starts
  unsaved: new Map(), // decisions by picture, until the server has them on disk
  saveError: "",
  lost: "", // why the server does not answer
  changes: JSON.parse(sessionStorage.getItem(location.pathname) ?? "[]"), // this tab's, for undo
};

export const classNames = () => state.status?.classes.slice(0, -1).map((each) => each.name) ?? [];

/** Whether `name` is a class, or none of them. Another tab may have renamed or deleted it. */
export const exists = (name) => state.status.classes.some((each) => each.name === name);

/** What `card` says: the latest decision, saved or not, or else the guess. */
export const tagOf = (card) => (state.unsaved.get(card.id) ?? card).label ?? card.guess;

/** The cards that a label goes to: the selected ones, or else the one at the cursor. */
export function targets() {
  const places = state.selected.size ? [...state.selected] : [state.cursor];
  return places.map((place) => state.cards[place]).filter(Boolean);
}

/** The cards that Enter confirms: the selected ones, or else the page's. */
export function confirmable() {
  const cards = state.selected.size ? targets() : state.cards;
  const isOpen = state.view.kind === "wrong" ? (c) => c.label : (c) => exists(c.guess) && !c.label;
  return cards.filter((card) => isOpen(card) && !card.isGone && !state.unsaved.has(card.id));
}

export function setChanges(changes) {
  state.changes = changes.slice(-500);
  sessionStorage.setItem(location.pathname, JSON.stringify(state.changes));
}

/** The answer to the call `name`. A failure's message is for the user. */
export async function call(name, fields = {}) {
  const request = { method: "POST", body: JSON.stringify(fields) };
  const response = await fetch(`api/${name}`, request).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.status === 403) throw new Error("The server was started again, at a new address.");
  const answer = await response
    .json()
    .catch(() => ({ error: "The server failed: see its terminal." }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}
