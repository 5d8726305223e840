function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric;
  const body = heading.closest("table").tBodies[0];
  const compare = numeric
    ? (a, b) => a.dataset.value - b.dataset.value
    : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  const cell = (row) => row.cells[heading.cellIndex];
  body.append(...[...body.rows].sort((a, b) => (descending ? -1 : 1) * compare(cell(a), cell(b))));
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));
