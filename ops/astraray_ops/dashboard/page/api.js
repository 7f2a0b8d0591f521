// Questions to the dashboard's server, with the key from the link that it printed.

/** Move the key out of the address bar. It is kept by origin, port included, so that new tabs work. */
export function takeKey() {
  const key = location.hash.match(/^#key=([\w-]+)$/)?.[1];
  if (key) {
    localStorage.setItem("key", key);
    history.replaceState(null, "", "#/");
  }
}

/** Call one of the API's methods. A failure has the fields of the API's errors. */
export function ask(method, request, signal) {
  return post(`/api/${method}`, JSON.stringify(request), signal);
}

/** Send an app a file, or else JSON text. */
export function call(app, value, signal) {
  return post(`/api/call?${new URLSearchParams({ app, as: value instanceof Blob ? "bytes" : "json" })}`, value, signal);
}

export async function allApps(signal) {
  const limit = 1000;
  const apps = [];
  for (;;) {
    const page = (await ask("ListApps", { after: apps.at(-1)?.name, limit }, signal)).apps;
    apps.push(...page);
    if (page.length < limit) return apps;
  }
}

async function post(path, body, signal) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("key")}` };
  let response, answer;
  try {
    response = await fetch(path, { method: "POST", headers, body, signal });
    answer = await response.json();
  } catch {
    signal.throwIfAborted();
    throw Object.assign(new Error("`astraray dashboard` does not answer"), { code: "stopped" });
  }
  if (!response.ok) throw Object.assign(new Error(answer.message), answer);
  return answer;
}
