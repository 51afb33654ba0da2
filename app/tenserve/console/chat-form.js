// The form for generation: a conversation or, with no chat template, a text to continue.

import { accepted, fromNetwork } from "./api.js";
import { fill, h, sleep } from "./dom.js";
import { copyButton } from "./files.js";
import * as format from "./format.js";
import { stored } from "./storage.js";
import { keptField, taskForm, textField } from "./task-form.js";
import { card, quietButton } from "./widgets.js";

const FOLLOW_PX = 40;
const PAUSE_MS = 15;

export function chatForm(model, runner) {
  const { chat: isChat, temperature: defaultTemperature, max_tokens: defaultLength } = model.task;
  const message = isChat
    ? textField(model, "Message", "Name three rivers.")
    : textField(model, "Text to continue", "Once upon a time");
  const system = keptField(model, "System prompt", h("textarea", { placeholder: "Optional" }));
  const numberField = (label, limits) =>
    keptField(model, label, h("input", { type: "number", ...limits }));
  const temperature = numberField("Temperature", {
    min: 0,
    step: "any",
    placeholder: defaultTemperature,
  });
  const length = numberField("Max tokens", { min: 1, placeholder: defaultLength });
  // Each turn is `{role, content, note}`.
  const conversation = stored(model, "conversation");
  const earlierTurns = () => (isChat && conversation.get()) || [];

  function requestFor(turns) {
    const number = (field) => (field.value() ? Number(field.value()) : undefined);
    const opening = system.value() ? [{ role: "system", content: system.value() }] : [];
    const messages = [...opening, ...turns].map(({ role, content }) => ({ role, content }));
    return {
      model: model.name,
      ...(isChat ? { messages } : { prompt: message.value() }),
      temperature: number(temperature),
      max_tokens: number(length),
      stream: true,
      stream_options: { include_usage: true },
    };
  }

  /** A message leaves its box for the conversation only once an answer has begun. */
  async function converse({ send, show }) {
    const turns = [...earlierTurns(), { role: "user", content: message.value() }];
    const answer = { role: "assistant", content: "", note: "" };
    const view = transcript([...turns, answer]);
    const meter = rateMeter();
    show(view.element);
    view.update(answer);
    const body = JSON.stringify(requestFor(turns));
    const response = await accepted(
      await send(isChat ? "v1/chat/completions" : "v1/completions", { body }),
    );
    if (isChat && message.value() === turns.at(-1).content) message.set("");
    let finish, usage;
    try {
      for await (const chunks of eventsOf(response)) {
        for (const chunk of chunks) {
          if (chunk.error) throw new Error(chunk.error.message);
          const [choice] = chunk.choices;
          const text = choice?.delta?.content ?? choice?.text;
          if (text) meter.count();
          [finish, usage] = [choice?.finish_reason ?? finish, chunk.usage ?? usage];
          answer.content += text ?? "";
        }
        answer.note = meter.report(usage);
        view.update(answer);
        const note = usage ? answer.note : "unfinished";
        if (isChat) conversation.set([...turns, { ...answer, note }]);
      }
      if (!finish) throw new Error("The stream ended before the answer did.");
    } finally {
      const ending = { stop: "", length: "reached the limit of tokens" }[finish] ?? "unfinished";
      view.update({ ...answer, note: [answer.note, ending].filter(Boolean).join(" · ") });
    }
  }

  function startAgain() {
    conversation.set([]);
    runner.clear();
  }

  function sendOnEnter(event) {
    const isPlain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.isComposing);
    if (event.key !== "Enter" || !isPlain) return;
    event.preventDefault();
    element.requestSubmit();
  }

  if (isChat) message.control.addEventListener("keydown", sendOnEnter);
  if (earlierTurns().length) runner.clear(transcript(earlierTurns()).element);
  const element = taskForm(
    ["Request", isChat && quietButton("New conversation", startAgain)],
    [message.element, isChat && system.element, h("div.pair", temperature.element, length.element)],
    () => runner.run(converse),
    "Send",
  );
  return { element };
}

/** The turns as a card. `update` redraws the last one, and follows it unless scrolled away. */
function transcript(turns) {
  const items = turns.map(({ role, content, note }) => {
    const parts = { text: h("p.text", content), note: h("p.rate.muted.small", note) };
    return { ...parts, element: h("li.turn", { "data-role": role }, parts.text, parts.note) };
  });
  const list = h(
    "ol.turns",
    { tabindex: 0 },
    items.map((item) => item.element),
  );

  function update({ content, note }) {
    const { text, note: noteLine } = items.at(-1);
    const isFollowing =
      !text.firstChild || list.scrollHeight - list.scrollTop - list.clientHeight < FOLLOW_PX;
    fill(text, content);
    fill(noteLine, note);
    if (isFollowing) list.scrollTop = list.scrollHeight;
  }

  return { element: card(["Result", copyButton(() => turns.at(-1).content)], list), update };
}

/** Until the server reports its count of tokens, each piece of text is taken for one. */
function rateMeter() {
  const started = performance.now();
  let [pieces, first, last] = [0];
  return {
    count() {
      last = performance.now();
      first ??= last;
      pieces += 1;
    },
    report(usage) {
      const tokens = usage?.completion_tokens ?? pieces;
      const rate = last > first && format.compact((1000 * (tokens - 1)) / (last - first));
      const facts = [
        usage && format.plural(tokens, "token"),
        rate && `${usage ? "" : "≈ "}${rate} tokens/s`,
        first && `first after ${format.duration((first - started) / 1000)}`,
      ];
      return facts.filter(Boolean).join(" · ");
    },
  };
}

/** The JSON documents of a stream of server-sent events: each time, all that have arrived. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await fromNetwork(reader.read())).done;) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    yield events
      .filter((event) => event.startsWith("data: {"))
      .map((event) => JSON.parse(event.slice("data: ".length)));
    // A fast model would otherwise keep the page from painting, and from hearing Stop.
    await sleep(PAUSE_MS);
  }
}
