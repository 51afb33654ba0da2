// Builds the page from elements and text nodes, never from markup, so names stay text.

const INVISIBLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** Spells out control characters, which would otherwise hide or reorder text. */
export function visible(text) {
  return text.replace(INVISIBLE, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** An element. `tag` may carry classes, as in `p.muted`; the attributes may be left out. */
export function h(tag, ...rest) {
  return build((name) => document.createElement(name), tag, rest);
}

export function svg(tag, ...rest) {
  return build((name) => document.createElementNS("http://www.w3.org/2000/svg", name), tag, rest);
}

/** Replaces an element's children. Arrays are flattened, and null, false and "" are dropped. */
export function fill(element, ...children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...kept.map((c) => (c instanceof Node ? c : visible(String(c)))));
  return element;
}

function build(create, tag, rest) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  return fill(element, rest);
}

/** Wraps an async task so that starting it again, or its `abort`, aborts the call before. */
export function latest(task) {
  let controller;
  const start = (...args) => {
    start.abort();
    controller = new AbortController();
    return task(controller.signal, ...args);
  };
  start.abort = () => controller?.abort();
  return start;
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Runs a task now and after each pause, while the tab is in view. Returns a way to stop. */
export function poll(task, milliseconds) {
  let stopped = false;
  (async () => {
    while (!stopped) {
      if (!document.hidden) await task();
      await sleep(milliseconds);
    }
  })();
  return () => (stopped = true);
}
