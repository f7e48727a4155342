const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const button = (text, onclick) => Object.assign(document.createElement("button"), { textContent: text, onclick });
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

for (const table of all("table.sortable")) {
  const body = table.tBodies[0], headings = all("th", table);
  headings.forEach((heading, column) => {
    const isName = heading.classList.contains("name");
    heading.replaceChildren(button(heading.textContent, () => {
      const rises = heading.getAttribute("aria-sort") === "descending" || (isName && !heading.hasAttribute("aria-sort"));
      headings.forEach(other => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", rises ? "ascending" : "descending");
      const sign = rises ? 1 : -1, text = row => row.cells[column].textContent;
      body.append(...[...body.rows].sort((a, b) => {
        if (isName) return sign * byName(text(a), text(b));
        const x = parseFloat(text(a)), y = parseFloat(text(b));
        return isNaN(x) - isNaN(y) || sign * (x - y) || 0; // A cell without a figure goes last.
      }));
    }));
  });
  if (body.rows.length > 10 && !table.classList.contains("whole")) {
    const toggle = () => {
      more.textContent = table.classList.toggle("folded") ? `Show all ${body.rows.length}` : "Show the first 10";
    };
    const more = button("", toggle);
    more.className = "more";
    table.parentElement.after(more);
    toggle();
  }
}

const select = document.querySelector("select");
if (select) {
  select.closest("nav").hidden = false;
  select.onchange = () => {
    for (const part of all("[data-for]")) part.hidden = !part.dataset.for.split(" ").includes(select.value);
    for (const link of all(".compared a")) link.parentElement.classList.toggle("chosen", numberIn(link) === select.value);
  };
  const numberIn = link => String(link.hash.split("-")[1] - 1);
  for (const link of all(".compared a")) {
    link.onclick = () => { select.value = numberIn(link); select.onchange(); };
    if (link.hash === location.hash) select.value = numberIn(link);
  }
  select.onchange();
}

onbeforeprint = () => all("details").forEach(details => details.open = true);
