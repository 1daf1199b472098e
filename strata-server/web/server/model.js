// What the server's model can do. It is asked again and again, since the server may restart with another.

import { reason, setProblem } from "../notices.js";
import { Signal } from "../signal.js";
import { call, isAboutKey } from "./api.js";

export const model = {
  name: "",
  /** In tokens. */
  context: 0,
  sees: false,
  /** The server shrinks larger pictures to this. */
  picturePixels: Number.POSITIVE_INFINITY,
  thinks: false,
  thinksByDefault: true,
  /** @type {string[]} */
  efforts: [],
};

/** @type {Signal<void>} */
export const serverAnswered = new Signal();

/** @returns {Promise<unknown>} What went wrong, if anything did. */
export async function refreshModel() {
  try {
    const props = await (await call("props")).json();
    model.name = props.model_alias;
    model.context = props.default_generation_settings?.n_ctx ?? 0;
    model.sees = props.modalities.vision;
    model.picturePixels = props.max_picture_pixels ?? Number.POSITIVE_INFINITY;
    model.thinks = props.chat_template.includes("enable_thinking");
    model.thinksByDefault = props.default_generation_settings?.enable_thinking ?? true;
    model.efforts = props.reasoning_efforts ?? [];
    serverAnswered.emit();
    setProblem("server", "");
  } catch (error) {
    setProblem("server", reason(error) + (isAboutKey(error) ? " Enter it in Settings." : ""));
    return error;
  }
}
