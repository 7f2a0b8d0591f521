// The page's addresses, such as #/apps/ocr/logs?version=2. Each says all that is shown, so Back and new tabs work.

export function link(path, query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${path.map(encodeURIComponent).join("/")}${search && "?"}${search}`;
}

/** Return the path, the query, and `with(changes)`, which gives the link to the same path with another query. */
export function here() {
  const [, where, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)/s);
  const path = where.split("/").filter(Boolean); // names hold no letter that is escaped
  const query = Object.fromEntries(new URLSearchParams(search));
  return { path, query, with: (changes) => link(path, { ...query, ...changes }) };
}
