// What every page has: the theme, keys, copying, pop-up forms, and times that keep up.
"use strict";

const one = (selector) => document.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// This runs before the first paint. A browser may deny storage altogether.
try {
  if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
} catch {}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  if (theme === system) localStorage.removeItem("theme");
  else localStorage.theme = theme;
}

async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  await navigator.clipboard.writeText(code.textContent);
  button.toggleAttribute("data-copied", true);
  setTimeout(() => button.removeAttribute("data-copied"), 1500);
}

function closePopups(but) {
  for (const popup of all(".popup[open]")) popup.open = popup === but;
}

addEventListener("click", ({ target }) => {
  closePopups(target.closest(".popup"));
  if (target.closest("[data-theme-switch]")) switchTheme();
  if (target.closest("[data-copy]")) copy(target.closest("[data-copy]"));
});

// A slow action shows that it is under way, and is not sent twice.
addEventListener("submit", ({ target, submitter }) => {
  if (target.method === "post" && submitter) setTimeout(() => (submitter.disabled = true));
});
addEventListener("pageshow", () => all("button:disabled").forEach((button) => (button.disabled = false)));

function neighbour(elements, current, step) {
  return elements[Math.max(0, Math.min(elements.length - 1, elements.indexOf(current) + step))];
}

const KEYS = {
  "/": () => one("input[type=search]")?.focus(),
  "?": () => one("#keys")?.showModal(),
  j: () => neighbour(all("[data-row]"), document.activeElement, 1)?.focus(),
  k: () => neighbour(all("[data-row]"), document.activeElement, -1)?.focus(),
  "]": () => neighbour(all(".tabs a"), one(".tabs [aria-current]"), 1)?.click(),
  "[": () => neighbour(all(".tabs a"), one(".tabs [aria-current]"), -1)?.click(),
  n: () => location.assign("/jobs/new"),
};

let lastKey = "";
addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isChord = event.ctrlKey || event.metaKey || event.altKey;
  if (key === "Escape") {
    target.closest(".popup")?.querySelector("summary").focus();
    closePopups();
  }
  if (key === "Enter" && isChord && target.matches("textarea")) target.form.requestSubmit();
  if (isChord || target.matches("input:not([type=checkbox]), textarea, select")) return;
  const section = lastKey === "g" && all("[data-go]").find((link) => link.dataset.go === key);
  lastKey = key;
  if (!section && !Object.hasOwn(KEYS, key)) return;
  event.preventDefault();
  if (section) section.click();
  else KEYS[key]();
});

function showTimes() {
  for (const time of all("time")) {
    const date = new Date(time.dateTime);
    const seconds = Math.trunc((Date.now() - date) / 1000);
    const units = [[172800, 86400, "d"], [3600, 3600, "h"], [60, 60, "m"], [0, 1, "s"]];
    const [, size, unit] = units.find(([least]) => Math.abs(seconds) >= least);
    const length = Math.floor(Math.abs(seconds) / size) + unit;
    time.textContent = seconds < 0 ? `in ${length}` : `${length} ago`;
  }
}
setInterval(showTimes, 10000);

function showDurations() {
  for (const duration of all("[data-since]")) {
    const seconds = Math.max(0, Math.floor((Date.now() - duration.dataset.since) / 1000));
    const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
    duration.textContent = hours ? `${hours}h ${minutes}m` : `${minutes ? `${minutes}m ` : ""}${seconds % 60}s`;
  }
}
setInterval(showDurations, 1000);

addEventListener("mouseover", ({ target }) => {
  if (target.matches("time")) target.title = new Date(target.dateTime).toLocaleString();
});

addEventListener("DOMContentLoaded", () => {
  for (const current of all("nav > [aria-current]")) {
    current.parentElement.scrollLeft = current.getBoundingClientRect().right - innerWidth + 60;
  }
});
