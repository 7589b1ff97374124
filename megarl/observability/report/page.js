// Filters the report's episodes, colours their tokens, and follows a running job.
// The page's policy allows only this very text. It writes text through textContent alone.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const labels = new Map(all("#column option").map((option) => [option.value, option.textContent]));
const tooltip = byId("tooltip");

function span(text, className = "") {
  return Object.assign(document.createElement("span"), { textContent: text, className });
}

// Links

function openTarget(hash) {
  const target = byId(hash.slice(1));
  if (target?.matches(".step")) {
    target.open = true;
    target.querySelector("summary").focus({ preventScroll: true });
    target.scrollIntoView();
  }
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link?.hash === location.hash) openTarget(location.hash); // no hashchange follows
});
addEventListener("hashchange", () => openTarget(location.hash));

// Filters

function filterEpisodes() {
  const task = byId("task").value;
  const finish = byId("finish").value;
  for (const count of all(".matching")) {
    const episodes = all(".episode", count.closest(".step"));
    for (const episode of episodes) {
      episode.hidden =
        (task !== "" && episode.dataset.task !== task) ||
        (finish !== "" && episode.dataset.finish !== finish) ||
        (byId("failed").checked && !("failed" in episode.dataset));
    }
    count.textContent = episodes.filter((episode) => !episode.hidden).length;
  }
}

// Tokens. A passage has one number for each token, or a single one for all of them.

const numbersOf = (passage, column) => passage.dataset[column]?.split(" ") ?? [];
const numberAt = (numbers, index) => numbers[numbers.length === 1 ? 0 : index];

function splitIntoTokens(passage) {
  const characters = [...passage.textContent];
  const lengths = numbersOf(passage, "lengths").map(Number);
  const tokens = document.createDocumentFragment();
  let start = 0;
  lengths.forEach((length, index) => {
    const end = index === lengths.length - 1 ? characters.length : start + length;
    const text = characters.slice(start, end).join("");
    tokens.append(span(text, text === "" ? "blank" : text[0] === "\n" ? "newline" : ""));
    start = end;
  });
  passage.replaceChildren(tokens);
}

// All episodes of a step share a scale, so that they can be compared.
function scaleOf(step, column) {
  let low = Infinity;
  let high = -Infinity;
  for (const passage of all(".trained", step)) {
    for (const value of numbersOf(passage, column).map(Number).filter(Number.isFinite)) {
      low = Math.min(low, value);
      high = Math.max(high, value);
    }
  }
  const origin = column === "version" ? high : 0;
  const extent = Math.max(Math.abs(low - origin), Math.abs(high - origin));
  const colour = (value) => {
    if (!Number.isFinite(value)) return "#e0e";
    const strength = extent ? Math.sqrt(Math.abs(value - origin) / extent) : 0;
    return `rgb(var(${value > origin ? "--above" : "--below"}) / ${0.6 * strength})`;
  };
  return { low, high, origin, colour };
}

function paintTokens(episode) {
  const column = byId("column").value;
  const legend = episode.querySelector(".legend");
  if (!legend || episode.dataset.painted === column) return;
  episode.dataset.painted = column;
  const { low, high, origin, colour } = scaleOf(episode.closest(".step"), column);
  let isRecorded = false;
  for (const passage of all(".trained", episode)) {
    if (!passage.firstElementChild) splitIntoTokens(passage);
    const numbers = numbersOf(passage, column);
    isRecorded ||= numbers.length > 0;
    [...passage.children].forEach((token, index) => {
      token.style.background = numbers.length ? colour(Number(numberAt(numbers, index))) : "";
    });
  }
  legend.textContent = `${labels.get(column)} ${isRecorded ? "" : "was not recorded for it"}`;
  const stops = [...new Set([low, origin, high])].filter(Number.isFinite).sort((a, b) => a - b);
  for (const value of isRecorded ? stops : []) {
    legend.appendChild(span(value)).style.background = colour(value);
  }
}

const paintOpenEpisodes = () => all(".step[open] .episode[open]").forEach(paintTokens);

function describe(element) {
  if (element.matches(".pin")) return element.getAttribute("aria-label");
  if (!element.matches(".trained > span")) return "";
  const passage = element.parentElement;
  const index = [...passage.children].indexOf(element);
  const lines = [JSON.stringify(element.textContent)];
  for (const [column, label] of labels) {
    const number = numberAt(numbersOf(passage, column), index);
    if (number !== undefined) lines.push(label.padEnd(20) + number.padStart(10));
  }
  return lines.join("\n");
}

function showTooltip(event) {
  tooltip.textContent = describe(event.target);
  tooltip.hidden = !tooltip.textContent;
  if (tooltip.hidden) return;
  tooltip.style.left = "0";
  const box = event.target.getBoundingClientRect();
  const below = box.bottom + 8;
  const fits = below + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${scrollX + Math.min(box.left, innerWidth - tooltip.offsetWidth - 24)}px`;
  tooltip.style.top = `${scrollY + (fits ? below : box.top - tooltip.offsetHeight - 8)}px`;
}

function applyControls() {
  if (!byId("column")) return;
  filterEpisodes();
  paintOpenEpisodes();
}

document.addEventListener("mousemove", showTooltip);
document.addEventListener("focusin", showTooltip);
document.addEventListener("toggle", paintOpenEpisodes, true);
document.addEventListener("change", applyControls);

// Following. A page from a file cannot fetch, so it loads itself again and restores its state.

const controls = () => all(".filters select, .filters input");
const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");

function isInView(element) {
  const box = element.getBoundingClientRect();
  return element.checkVisibility() && box.bottom > 0 && box.top < innerHeight;
}

function saveState() {
  // Sections above may grow, so the place is kept relative to what begins nearest to the top.
  const places = all("table[id], details[id], h2[id], h3[id]")
    .filter((element) => element.checkVisibility())
    .map((element) => [element.id, element.getBoundingClientRect().top])
    .sort((a, b) => Math.abs(a[1]) - Math.abs(b[1]));
  const state = {
    places,
    controls: controls().map((control) => [control.id, control[stateOf(control)]]),
    open: all("details[id]").map((details) => [details.id, details.open]),
  };
  history.scrollRestoration = "manual";
  history.replaceState(state, "", location.href.split("#")[0]);
}

function restoreState(state) {
  for (const control of controls()) {
    const saved = state.controls.find(([id]) => id === control.id);
    if (saved) control[stateOf(control)] = saved[1];
    if (control.selectedIndex === -1) control.selectedIndex = 0;
  }
  for (const [id, isOpen] of state.open) byId(id)?.toggleAttribute("open", isOpen);
  applyControls();
  const [id, top] = state.places.find(([id]) => byId(id));
  scrollBy(0, byId(id).getBoundingClientRect().top - top);
  history.replaceState(null, "");
  history.scrollRestoration = "auto";
}

function follow(checkbox) {
  let isBusy = false;
  for (const name of ["wheel", "keydown", "pointerdown", "pointermove"]) {
    addEventListener(name, () => (isBusy = true), { passive: true });
  }
  setInterval(() => {
    // The latest step gives way to the next one, which must not happen while it is read.
    const isReading = all(".latest .episode[open]").some(isInView) || getSelection().type === "Range";
    if (checkbox.checked && !isBusy && !isReading && !document.hidden) {
      saveState();
      location.reload();
    }
    isBusy = false;
  }, 1000 * checkbox.dataset.seconds);
}

addEventListener("pageshow", () => {
  if (history.state) {
    restoreState(history.state);
  } else {
    applyControls();
    openTarget(location.hash);
  }
});
if (byId("follow")) follow(byId("follow"));
