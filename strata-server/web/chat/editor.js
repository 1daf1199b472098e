// A text box with attached files, for a new message or an edit. What it holds is a draft, and so is saved as it changes.

import { element, fill, iconButton, isTouchScreen, onFiles } from "../dom.js";
import { reason, toast } from "../notices.js";
import { model, serverAnswered } from "../server/model.js";
import { checkSettings } from "../settings/dialog.js";
import { discardDraft, isEmpty, readDraft, writeDraft } from "../store/drafts.js";
import { attachmentView, readAttachment } from "./attachments.js";

/** @import { Draft } from "../store/drafts.js" */

// The style sheet shows each editor's picture button by this.
serverAnswered.on(() => document.body.classList.toggle("sees", model.sees));

export class Editor {
  #key = "";
  /** Ends when the files that were given so far have been read. */
  #reading = Promise.resolve();
  #tray = element("div", { className: "attachments" });

  /**
   * @param {string} label
   * @param {(draft: Draft) => boolean} send Says whether it took the message.
   */
  constructor(label, send) {
    this.area = element("textarea", { rows: 1, ariaLabel: label, placeholder: label, dir: "auto" });
    this.area.oninput = () => writeDraft(this.#key, { text: this.area.value });
    this.area.onpaste = ({ clipboardData }) => {
      // Office programs put a picture of the copied text beside it.
      if (!clipboardData?.types.includes("text/rtf")) this.attach([...(clipboardData?.files ?? [])]);
    };
    this.area.onkeydown = (event) => {
      // Enter may instead end an input method's composition, or a line on a phone.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
      event.preventDefault();
      this.form.requestSubmit();
    };
    const pickers = [this.#picker("file", "Add text file", ""), this.#picker("picture", "Add picture", "image/*")];
    /** The owner adds its own controls here. */
    this.row = element("div", { className: "row" }, ...pickers.flat());
    this.form = element("form", { className: "editor" }, this.#tray, this.area, this.row);
    this.form.onsubmit = async (event) => {
      event.preventDefault();
      const key = this.#key;
      await this.#reading;
      const draft = { ...readDraft(key), text: this.area.value };
      if (key !== this.#key || isEmpty(draft) || !checkSettings() || !send(draft)) return;
      discardDraft(key);
      this.open(this.#key);
    };
    this.takeDrops(this.form);
  }

  /** @param {string} key The draft to show. */
  open(key) {
    this.#key = key;
    this.area.value = readDraft(key).text;
    this.#drawTray();
  }

  /** @param {File[]} files */
  attach(files) {
    // The user may open another conversation while a file is read.
    const key = this.#key;
    for (const file of files) {
      this.#reading = this.#reading.then(async () => {
        try {
          const attachment = await readAttachment(file);
          writeDraft(key, { attachments: [...readDraft(key).attachments, attachment] });
          this.#drawTray();
        } catch (error) {
          toast(`${file.name} was not attached. ${reason(error)}`);
        }
      });
    }
  }

  /** @param {HTMLElement} zone Files that are dropped on it are attached. */
  takeDrops(zone) {
    zone.ondragover = (event) => {
      if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
    };
    zone.ondrop = (event) => {
      if (!event.dataTransfer?.files.length) return;
      event.preventDefault();
      event.stopPropagation();
      this.attach([...event.dataTransfer.files]);
    };
  }

  /**
   * @param {string} icon
   * @param {string} label
   * @param {string} accept
   */
  #picker(icon, label, accept) {
    const input = element("input", { type: "file", multiple: true, hidden: true, accept });
    onFiles(input, (files) => {
      this.attach(files);
      this.area.focus();
    });
    const opener = iconButton(icon, label, () => input.click());
    opener.classList.add(`add-${icon}`);
    return [opener, input];
  }

  #drawTray() {
    const { attachments } = readDraft(this.#key);
    const items = attachments.map((attachment) => {
      const remove = iconButton("close", `Remove ${attachment.name}`, () => {
        writeDraft(this.#key, { attachments: attachments.filter((other) => other !== attachment) });
        this.#drawTray();
        this.area.focus();
      });
      return element("div", {}, attachmentView(attachment), remove);
    });
    fill(this.#tray, ...items);
  }
}
