// The form for image classification: a picture is dropped, pasted or chosen.

import { pathOf } from "./api.js";
import { fill, h } from "./dom.js";
import { acceptDrops, fileButton } from "./files.js";
import * as format from "./format.js";
import { answerCard, fetchAnswer } from "./result.js";
import { stored } from "./storage.js";
import { taskForm } from "./task-form.js";
import { scoreBars } from "./text-forms.js";

const PREVIEW_PX = 640;

export function imageForm(model, runner) {
  // A file outlasts a visit to another model, but no browser stores it through a reload.
  const draft = stored(model, "image");
  const preview = h("div.preview");
  const chosen = () => (draft.get() instanceof File ? draft.get() : undefined);

  function paste({ clipboardData: { files } }) {
    if (files.length) use(files[0]);
  }

  function use(file) {
    draft.set(file);
    showPreview(file);
    submit();
  }

  /** If the browser cannot read the file, the server's answer says what is wrong with it. */
  async function showPreview(file) {
    const caption = h("p.small", `${file.name}, ${format.bytes(file.size)}`);
    fill(preview, caption);
    const bitmap = await createImageBitmap(file).catch(() => undefined);
    if (!bitmap || file !== chosen()) return;
    const scale = Math.min(1, PREVIEW_PX / Math.max(bitmap.width, bitmap.height));
    const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
    const canvas = h("canvas", { width, height, role: "img", "aria-label": "The chosen picture" });
    canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
    bitmap.close();
    fill(preview, canvas, caption);
  }

  function submit() {
    runner.run(async (run) => {
      const body = chosen();
      if (!body) throw new Error("Choose a picture first.");
      const type = body.type || "application/octet-stream";
      const reply = await fetchAnswer(run, `${pathOf(model)}/classify`, { body, type });
      run.show(await answerCard(reply, ({ results }) => scoreBars(results[0])));
    });
  }

  if (chosen()) showPreview(chosen());
  const zone = h(
    "div.drop",
    { tabindex: 0, onpaste: paste },
    preview,
    h("p.muted", "Drop or paste a JPEG, PNG or WebP picture here."),
    fileButton("Choose a picture", "image/jpeg,image/png,image/webp", use),
  );
  const element = taskForm("Request", zone, submit);
  acceptDrops(element, use);
  // A picture that is dragged as a link would otherwise replace the page.
  element.addEventListener("drop", (event) => event.preventDefault());
  return { element };
}
