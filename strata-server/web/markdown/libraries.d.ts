// The globals that the vendored scripts define once they are loaded.

declare const temml: typeof import("temml").default;

declare const hljs: {
  getLanguage(name: string): object | undefined;
  highlight(code: string, options: { language: string }): { value: string };
};
