// Follows a log as it grows, and marks and continues a search of it.

const MOST_LINES = 3000;
const MOST_MATCHES = 200;

// Makes a change, and stays at the end of the log if the reader was there.
function keepLogAtEnd(change) {
  const before = one("#log");
  const wasAtEnd = before && before.scrollHeight - before.scrollTop - before.clientHeight < 40;
  change();
  if (wasAtEnd) one("#log")?.scrollTo(0, 1e9);
}

// The hub has made this markup, as it has the page's.
function extendLog({ lines, unfinished, next, skips }) {
  const log = one("#log[data-keep]");
  if (!log) return;
  const [beyond, settled] = log.children;
  keepLogAtEnd(() => {
    if (skips) settled.replaceChildren();
    const fresh = document.createElement("template");
    fresh.innerHTML = lines;
    // Lines before the first heading go on with the last step.
    for (const line of [...fresh.content.children]) {
      const last = settled.lastElementChild;
      (last?.matches(".section") && !line.matches(".section") ? last : settled).append(line);
    }
    log.querySelector(".unfinished").innerHTML = unfinished;
    log.dataset.next = next;
    const excess = all("div[data-at]", settled).slice(0, -MOST_LINES);
    excess.forEach((line) => line.remove());
    while (excess.length && settled.children.length > 1 && settled.firstElementChild.matches(".section:not(:has(div))")) {
      settled.firstElementChild.remove();
    }
    if (skips || excess.length) {
      const earlier = beyond.querySelector("[rel=prev]");
      const url = new URL(earlier.href);
      url.searchParams.set("to", settled.querySelector("div[data-at]")?.dataset.at ?? next);
      earlier.href = url;
      beyond.hidden = false;
    }
  });
}

function highlight() {
  const lines = one("[data-highlight]");
  if (!lines || !CSS.highlights) return;
  const pattern = new RegExp(lines.dataset.highlight.replace(/[^\w\s]/g, (sign) => `\\u${sign.charCodeAt(0).toString(16).padStart(4, "0")}`), "gi");
  const [texts, found] = [document.createTreeWalker(lines.querySelector(".settled"), NodeFilter.SHOW_TEXT), new Highlight()];
  while (texts.nextNode() && found.size < 2000) {
    for (const { 0: match, index } of texts.currentNode.data.matchAll(pattern)) {
      const range = new Range();
      range.setStart(texts.currentNode, index);
      range.setEnd(texts.currentNode, index + match.length);
      found.add(range);
    }
  }
  CSS.highlights.set("found", found);
}

// The hub searches a stretch at a time, so that each answer is quick.
async function searchOn() {
  let further;
  while ((further = one("#matches [rel=next]")) && all("#matches [data-row]").length < MOST_MATCHES) {
    further.textContent = "Searching…";
    const fresh = await fetchPage(further.href);
    one("#matches .settled").append(...all("#matches [data-row]", fresh));
    one("#matches .beyond").replaceWith(fresh.querySelector("#matches .beyond"));
    highlight();
  }
}

addEventListener("DOMContentLoaded", () => {
  one("#log[data-at-end]")?.scrollTo(0, 1e9);
  highlight();
  searchOn();
});
