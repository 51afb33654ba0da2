// Controls for the open dimensions of a model's inputs. They show the sizes that the form holds.

import { h } from "./dom.js";
import { stored } from "./storage.js";
import { growing } from "./widgets.js";

const SHOWN_AT_FIRST = 6;

/** `onresize` gets the sizes that have been chosen, and the fields that the last choice affects. */
export function dimensionControls(model, fields, onresize) {
  const axes = Map.groupBy(fields.flatMap(openAxes), (axis) => axis.name);
  const draft = stored(model, "sizes");
  const boxes = new Map([...axes.keys()].map((name) => [name, sizeBox(name)]));
  const kept = () => new Map(draft.get()?.filter(([name]) => axes.has(name)));
  // Choices whose example has not arrived yet.
  let pending = new Map();

  function sizeBox(name) {
    const box = h("input", { type: "number", min: 0, required: true });
    box.onchange = () => {
      if (!box.validity.valid) return update();
      pending.set(name, box.valueAsNumber);
      const affected = [...pending.keys()].flatMap((key) =>
        axes.get(key).map(({ field }) => field),
      );
      onresize(new Map([...kept(), ...pending]), affected);
    };
    return box;
  }

  /** Where inputs disagree on a size, its box is empty. An empty list hides its inner sizes. */
  function update() {
    pending = new Map();
    for (const [name, box] of boxes) {
      const sizes = new Set(axes.get(name).map(({ field, axis }) => field.shape()[axis]));
      sizes.delete(undefined);
      box.value = sizes.size === 1 ? [...sizes][0] : "";
    }
  }

  for (const field of fields) field.element.addEventListener("input", update);
  const controls = [...boxes].map(([name, box]) => h("label", h("code", name), box));
  const element =
    controls.length > 0 &&
    h(
      "fieldset.dimensions",
      h("legend.muted.small", "Change a size to fill its inputs with a new example."),
      growing(controls, SHOWN_AT_FIRST, (shown) => h("div.sizes", shown)),
    );
  return { element, update, kept, keep: (sizes) => draft.set([...sizes]) };
}

/** The server calls a dimension with no name INPUT:AXIS, where a sequence's length is no axis. */
function openAxes(field) {
  const { name, type, dims } = field.spec;
  if (!dims || /map<|<sequence</.test(type)) return [];
  const skipped = type.startsWith("sequence<") ? 1 : 0;
  return dims
    .slice(skipped)
    .flatMap((size, axis) =>
      typeof size === "number"
        ? []
        : [{ name: size ?? `${name}:${axis}`, field, axis: axis + skipped }],
    );
}
