// The sidebar's Export and Import.

import { byId, element, onFiles } from "../dom.js";
import { reason, toast } from "../notices.js";
import { exportConversations, importConversations } from "../store/archive.js";
import { allHeaders } from "../store/conversations.js";

/** @import { Header } from "../store/database.js" */

/**
 * @param {Header[]} headers
 * @param {string} name
 */
export async function download(headers, name) {
  const href = URL.createObjectURL(await exportConversations(headers));
  const words = name.match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["conversation"];
  element("a", { href, download: `${words.join("-")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const picker = byId("import-files", HTMLInputElement);
onFiles(picker, async (files) => {
  for (const file of files) {
    try {
      const count = await importConversations(file);
      toast(`Imported ${count} ${count === 1 ? "conversation" : "conversations"} from ${file.name}.`);
    } catch (error) {
      const cause = error instanceof SyntaxError ? `It is not whole JSON: ${error.message}` : reason(error);
      toast(`${file.name} was not imported. ${cause}`);
    }
  }
});
byId("import").onclick = () => picker.click();
byId("export-all").onclick = () => {
  const kept = allHeaders().filter(({ deleted }) => !deleted);
  download(kept, `strata ${new Date().toLocaleDateString("sv")}`);
};
