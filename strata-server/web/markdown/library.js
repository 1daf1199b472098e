// Fetches a large library from the server when it is first needed.

import { element } from "../dom.js";
import { serverAnswered } from "../server/model.js";

/** @param {string} file */
const fetchFile = (file) =>
  new Promise((resolve) => {
    const url = `web/vendor/${file}`;
    const node = file.endsWith(".css")
      ? element("link", { rel: "stylesheet", href: url })
      : element("script", { src: url });
    node.onload = resolve;
    node.onerror = () => {
      node.remove();
      serverAnswered.next().then(() => resolve(fetchFile(file)));
    };
    document.head.append(node);
  });

/**
 * @param {string[]} files
 * @returns {(job: () => void) => void} Runs a job now if the files are loaded, and otherwise once they are.
 */
export function library(...files) {
  /** @type {Promise<unknown> | undefined} */
  let loading;
  let isLoaded = false;
  return (job) => {
    if (isLoaded) return job();
    loading ??= Promise.all(files.map(fetchFile)).then(() => {
      isLoaded = true;
    });
    loading.then(job);
  };
}
