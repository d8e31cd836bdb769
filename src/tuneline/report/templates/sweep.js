// Sorting the table of runs, and picking out one run's curves.
const table = document.getElementById("runs");
const rows = [...table.tBodies[0].rows];
const headings = [...table.tHead.rows[0].cells];
const curves = [...document.querySelectorAll('g[id^="curve-"]')];

function sortBy(column) {
  const sign = headings[column].ariaSort === "ascending" ? -1 : 1;
  for (const heading of headings) heading.ariaSort = null;
  headings[column].ariaSort = sign > 0 ? "ascending" : "descending";
  rows.sort((first, second) => {
    const cells = [first.cells[column], second.cells[column]];
    const [a, b] = cells.map((cell) => cell.textContent.trim());
    if (!a || !b) return !a - !b; // Empty cells go last in both directions.
    const gap = cells[0].dataset.value - cells[1].dataset.value;
    return sign * (Number.isNaN(gap) ? a.localeCompare(b, "en", { numeric: true }) : gap);
  });
  table.tBodies[0].append(...rows);
}

const runOf = (element) => element.dataset.run ?? element.id.split("-")[1];
let pinned;

function pick(run = pinned) {
  for (const curve of curves) curve.classList.toggle("faded", !!run && runOf(curve) !== run);
  for (const row of rows) row.classList.toggle("picked", runOf(row) === run);
}

headings.forEach((heading, column) => heading.addEventListener("click", () => sortBy(column)));
for (const curve of curves) {
  const tip = document.createElementNS(curve.namespaceURI, "title");
  tip.textContent = rows[runOf(curve)].title;
  curve.prepend(tip);
}
for (const element of [...rows, ...curves]) {
  element.addEventListener("pointerenter", () => pick(runOf(element)));
  element.addEventListener("pointerleave", () => pick());
  element.addEventListener("click", () => {
    pinned = pinned === runOf(element) ? undefined : runOf(element);
    pick();
  });
}
