// Keeps a page up to date: when the hub's stream says so, it fetches the page again and changes only what differs.

const REFRESH_PAUSE = 500;
const RECONNECT_PAUSE = 2000;

// Makes `old` like `fresh` in place, so that focus, scrolling and whatever has been typed or opened all stay.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const isFollowed = old.dataset.keep && old.dataset.keep === fresh.dataset.keep;
  // The script owns the form for comments, and a file that has one.
  if (isFollowed || old.matches(".popup[open], #comments, .file:has(.line-comment)") || old.isEqualNode(fresh)) return;
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const named = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const twin = child.id ? named.get(child.id) : place && !place.id && isAlike(place, child) && place;
    if (twin) morph(twin, child);
    if (twin && twin === place) place = place.nextSibling;
    else old.insertBefore(twin || child, place);
  }
  while (place) {
    const stale = place;
    place = place.nextSibling;
    stale.remove();
  }
}

// A form never turns into another, or a click would do what nobody meant.
function isAlike(old, fresh) {
  const purpose = (node) => {
    if (!node.matches?.("form, .popup")) return null;
    const form = node.querySelector("form") ?? node;
    return `${form.getAttribute("action")} ${form.querySelector("[type=hidden]:is([name=rule], [name=asked])")?.value}`;
  };
  return old.nodeName === fresh.nodeName && purpose(old) === purpose(fresh);
}

async function fetchPage(url) {
  const response = await fetch(url);
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(`the hub answered ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

let wanted = null;
let isRefreshing = false;

// However often it is called, one fetch is under way at a time, and one follows the last call.
async function refresh(url = location.href) {
  wanted = url;
  if (isRefreshing) return;
  isRefreshing = true;
  while (wanted) {
    const next = wanted;
    wanted = null;
    try {
      const fresh = await fetchPage(next);
      keepLogAtEnd(() => morph(one("main"), fresh.querySelector("main")));
      restoreComments();
      one("#offline").hidden = true;
      wanted = one("a[data-fetch]")?.href ?? wanted;
      connect();
    } catch {
      one("#offline").hidden = false;
    }
    await new Promise((resume) => setTimeout(resume, REFRESH_PAUSE));
  }
  isRefreshing = false;
}

let stream = null;
let streamKey = null;

// A browser keeps only six connections to a host, so a tab that is not shown gives its own up.
function connect() {
  const [address, log] = [one("main").dataset.live, one("#log[data-keep]")];
  const key = address && !document.hidden ? `${address} ${log?.dataset.keep}` : null;
  if (key === streamKey) return;
  stream?.close();
  streamKey = key;
  if (!key) return;
  stream = new EventSource(log ? `${address}&attempt=${log.dataset.keep}&from=${log.dataset.next}` : address);
  stream.addEventListener("changed", () => refresh());
  stream.addEventListener("log", ({ data }) => extendLog(JSON.parse(data)));
  // The browser's own retry would ask for the log from the old position.
  stream.addEventListener("error", ({ target }) => {
    target.close();
    streamKey = null;
    setTimeout(() => {
      refresh();
      connect();
    }, RECONNECT_PAUSE);
  });
}

addEventListener("DOMContentLoaded", () => {
  connect();
  if (one("a[data-fetch]")) refresh(one("a[data-fetch]").href);
});
document.addEventListener("visibilitychange", connect);
