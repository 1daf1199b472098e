// Reads the files that the user attaches, and shows them.

import { element } from "../dom.js";
import { model } from "../server/model.js";
import { MOST_PICTURE_BYTES, shrink } from "./pictures.js";

/** @import { Attachment } from "../store/turns.js" */

const MOST_TEXT_MEBIBYTES = 4;
const MOST_PICTURE_MEBIBYTES = 100;

/**
 * @param {File} file
 * @param {"readAsText" | "readAsDataURL"} method
 * @param {number} mostMebibytes
 * @returns {Promise<string>}
 */
const read = (file, method, mostMebibytes) =>
  new Promise((resolve, reject) => {
    if (file.size > mostMebibytes * 2 ** 20) throw new Error(`It is over ${mostMebibytes} MiB.`);
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader[method](file);
  });

/**
 * @param {File} file
 * @returns {Promise<Attachment>} Rejects with the reason if the model cannot be given the file.
 */
export async function readAttachment(file) {
  const { name, type } = file;
  if (type.startsWith("image/") && type !== "image/svg+xml") {
    if (!model.sees) throw new Error("This model does not see pictures.");
    const original = await read(file, "readAsDataURL", MOST_PICTURE_MEBIBYTES);
    const url = await shrink(original, MOST_PICTURE_BYTES).catch(() => {
      throw new Error("The browser cannot read this picture. Save it as PNG or JPEG.");
    });
    return { kind: "picture", name, url };
  }
  const text = await read(file, "readAsText", MOST_TEXT_MEBIBYTES);
  if (text.includes("\0") || text.includes("\uFFFD"))
    throw new Error("It is not plain text. Save it as text in UTF-8.");
  return { kind: "text", name, text: text.replaceAll("\r\n", "\n") };
}

/** @param {Attachment} attachment */
export function attachmentView(attachment) {
  const { name } = attachment;
  if (attachment.kind === "picture") return element("img", { loading: "lazy", src: attachment.url, alt: name });
  const size = element("small", {}, ` ${attachment.text.length.toLocaleString()} characters`);
  const content = element("pre", { tabIndex: 0 }, attachment.text);
  return element("details", { className: "file" }, element("summary", {}, name, size), content);
}
