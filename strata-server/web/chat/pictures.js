// Shrinks pictures to what the model takes, which also keeps requests and stored conversations small.

import { element } from "../dom.js";
import { model } from "../server/model.js";

const READ_BY_SERVER = /^data:image\/(?:png|jpeg|webp|gif);/;
/** A picture's URL may be this long, or shorter if a request has many. */
export const MOST_PICTURE_BYTES = 4 * 2 ** 20;
const JPEG_QUALITY = 0.92;

/**
 * @param {HTMLImageElement} image
 * @param {number} scale
 */
function redraw(image, scale) {
  const [width, height] = [image.naturalWidth, image.naturalHeight].map((side) =>
    Math.max(1, Math.floor(side * scale)),
  );
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  if (!context) throw new Error("the browser has no memory for it");
  // The server shows what is transparent on white too.
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return canvas;
}

/**
 * A picture that is small enough comes back unchanged. Rejects if the browser cannot read it.
 * @param {string} url With the data in it.
 * @param {number} mostBytes
 */
export async function shrink(url, mostBytes) {
  const image = element("img", { src: url });
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror }));
  let scale = Math.min(1, Math.sqrt(model.picturePixels / (image.naturalWidth * image.naturalHeight)));
  if (scale === 1 && url.length <= mostBytes && READ_BY_SERVER.test(url)) return url;
  // JPEG would blur the text in a screenshot.
  let type = url.startsWith("data:image/png") ? "image/png" : "image/jpeg";
  for (;;) {
    const smaller = redraw(image, scale).toDataURL(type, JPEG_QUALITY);
    if (smaller.length <= mostBytes) return smaller;
    if (type === "image/jpeg") scale *= 0.9 * Math.sqrt(mostBytes / smaller.length);
    type = "image/jpeg";
  }
}
