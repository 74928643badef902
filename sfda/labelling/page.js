const MOST_OPTIONS = 8;
const fields = [...document.querySelectorAll("input")];
const list = document.getElementById("options");
const saveButton = document.getElementById("save");
let options = [];
let chosen = -1;
let keepsText = true;

const plain = (name) => name.normalize("NFC").toLowerCase().replace(/[\s_-]+/g, "");
const known = new Set(CLASSES.map(plain));
const isNew = (name) => plain(name) !== "" && !known.has(plain(name));

function withStorage(action) {
  try {
    return action(localStorage);
  } catch {
    keepsText = false;
  }
}

function refresh() {
  for (const field of fields) field.parentNode.classList.toggle("new", isNew(field.value));
  const done = fields.filter((field) => field.value.trim()).length;
  const warning = keepsText ? "" : ". This browser forgets them on a reload, so save first.";
  document.getElementById("progress").textContent = `${done} of ${fields.length} labelled${warning}`;
}

function remember(field) {
  withStorage((storage) => storage.setItem(`sfda-${field.dataset.key}`, field.value));
  refresh();
}

// The name itself comes first, then those that start with it, then those that hold it.
function suggest(field) {
  const text = field.value.trim();
  const typed = plain(text);
  const added = fields.filter((other) => other !== field).map((other) => other.value.trim());
  const rank = (name) => [name === text, plain(name) === typed, plain(name).startsWith(typed), true].indexOf(true);
  const names = [...new Set([...CLASSES, ...added.filter(isNew)])].filter((name) => plain(name).includes(typed));
  options = (typed ? names.sort((a, b) => rank(a) - rank(b)) : names).slice(0, MOST_OPTIONS);
  if (isNew(text) && !options.some((name) => plain(name) === typed)) options.push(text);
  chosen = typed ? 0 : -1;
  show(field);
}

function show(field) {
  list.replaceChildren(...options.map((name, index) => {
    const item = Object.assign(document.createElement("li"), { id: `option-${index}`, role: "option", textContent: name });
    item.classList.toggle("new", isNew(name));
    item.ariaSelected = index === chosen;
    item.addEventListener("mousedown", (event) => {
      event.preventDefault();
      chosen = index;
      accept(field);
      move(field, 1);
    });
    return item;
  }));
  field.parentNode.append(list);
  list.hidden = !options.length;
  field.ariaExpanded = !list.hidden;
  field.setAttribute("aria-activedescendant", chosen < 0 ? "" : `option-${chosen}`);
}

function close(field) {
  [options, chosen] = [[], -1];
  show(field);
}

function accept(field) {
  if (chosen >= 0) field.value = options[chosen];
  remember(field);
}

function move(field, step) {
  const next = fields[fields.indexOf(field) + step] ?? (step > 0 ? saveButton : field);
  next.focus({ preventScroll: true });
  if (next !== saveButton) next.parentNode.scrollIntoView({ block: "center" });
}

// A spreadsheet would run a cell that starts like a formula; sfda takes the guard off again.
function cell(text, guard) {
  const safe = /^(?![+-]\d*\.?\d*$)[=+\-@\t\r]/.test(text) ? guard + text : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function save() {
  if (fields.includes(document.activeElement)) accept(document.activeElement);
  const rows = fields.map((field, row) => `${cell(PATHS[row], "./")},${cell(field.value.trim(), "'")}\r\n`);
  const text = `path,label\r\n${rows.join("")}`;
  const mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : "";
  const href = URL.createObjectURL(new Blob([mark + text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "labels.csv" }).click();
}

for (const field of fields) {
  field.value = withStorage((storage) => storage.getItem(`sfda-${field.dataset.key}`)) ?? "";
  // A label that is there already must not be completed to another just by passing through.
  field.addEventListener("focus", () => (field.value ? field.select() : suggest(field)));
  field.addEventListener("blur", () => close(field));
  field.addEventListener("input", () => {
    remember(field);
    suggest(field);
  });
  field.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") close(field);
    if (event.key === "Tab" || event.key === "Enter") accept(field);
    if (event.key === "Enter") {
      event.preventDefault();
      move(field, event.shiftKey ? -1 : 1);
    }
    if ((event.key === "ArrowDown" || event.key === "ArrowUp") && options.length) {
      event.preventDefault();
      chosen = (event.key === "ArrowDown" ? chosen + 1 : Math.max(chosen, 0) + options.length - 1) % options.length;
      show(field);
    }
  });
}
saveButton.addEventListener("click", save);
document.addEventListener("keydown", (event) => {
  if ((event.ctrlKey || event.metaKey) && event.key === "s") {
    event.preventDefault();
    save();
  }
});
refresh();
(fields.find((field) => !field.value) ?? saveButton).focus();
