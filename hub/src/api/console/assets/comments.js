// Opens a box for a comment under a line of a change, and keeps the drafts until the hub has taken them.

const COMMENT_FIELDS = ["on_path", "on_line", "on_text", "comment"];

const valuesOf = (box) => COMMENT_FIELDS.map((name) => box.querySelector(`[name=${name}]`).value);

// A removed line has only its old number, which gets a minus.
function numberOf(row) {
  const [old, fresh] = all("i", row).map((number) => number.textContent);
  return fresh || `-${old}`;
}

function saveComments() {
  const form = one("#comments");
  const comments = all(".line-comment").map(valuesOf).filter((values) => values[3].trim());
  const [key, overall] = [`comments ${form.dataset.task}`, form.elements.overall.value];
  form.querySelector("[data-count]").textContent = comments.length ? `${comments.length} on ${comments.length > 1 ? "lines" : "a line"}` : "";
  try {
    if (comments.length || overall) localStorage[key] = JSON.stringify({ comments, overall });
    else localStorage.removeItem(key);
  } catch {}
}

// One whose line is not on this page stands in the form.
function addComment(values) {
  const [path, line, quote] = values;
  const box = one("#comments template").content.firstElementChild.cloneNode(true);
  COMMENT_FIELDS.forEach((name, index) => (box.querySelector(`[name=${name}]`).value = values[index]));
  box.querySelector("code").textContent = `${path}:${line}`;
  const file = all(".file[data-path]").find((file) => file.dataset.path === path);
  const isIt = (row) => numberOf(row) === line && row.querySelector("code").textContent.slice(0, 400) === quote;
  const row = file && all(".diff > div:has(> i)", file).find(isIt);
  if (row) row.after(box);
  else one("#comments .elsewhere").append(box);
  return box;
}

// A form that the hub has refused comes back with its comments, and those count.
function restoreComments() {
  const form = one("#comments");
  if (!form || form.isRestored) return;
  form.isRestored = true;
  let draft = { comments: all(".line-comment").map(valuesOf), overall: form.elements.overall.value };
  try {
    if (!draft.comments.length && !draft.overall) draft = JSON.parse(localStorage[`comments ${form.dataset.task}`]);
  } catch {}
  all(".line-comment").forEach((box) => box.remove());
  draft.comments.forEach(addComment);
  form.elements.overall.value = draft.overall;
  saveComments();
}

addEventListener("click", ({ target }) => {
  if (!one("#comments")) return;
  const row = target.closest(".file[data-path] .diff i")?.parentElement;
  if (row) {
    const values = [row.closest(".file").dataset.path, numberOf(row), row.querySelector("code").textContent.slice(0, 400), ""];
    const box = row.nextElementSibling?.matches(".line-comment") ? row.nextElementSibling : addComment(values);
    box.querySelector("textarea").focus();
  } else if (target.closest("[data-discard]")) {
    target.closest(".line-comment").remove();
    saveComments();
  }
});

addEventListener("input", ({ target }) => {
  if (target.form?.id === "comments") saveComments();
});

addEventListener("DOMContentLoaded", () => {
  const url = new URL(location.href);
  if (url.searchParams.has("sent")) {
    try {
      localStorage.removeItem(`comments ${url.searchParams.get("sent")}`);
    } catch {}
    url.searchParams.delete("sent");
    history.replaceState(null, "", url);
  }
  restoreComments();
});
