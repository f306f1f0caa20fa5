import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  {
    languageOptions: {sourceType: "script", globals: globals.browser},
    rules: {
      "eqeqeq": "error",
      "max-lines-per-function": ["error", 30],
      "no-implied-eval": "error",
      "no-misleading-character-class": "off", // the page looks for joiners on purpose
      "no-shadow": "error",
      "no-var": "error",
      "prefer-const": "error",
      // Seats' text stays text, so nothing may be parsed as markup.
      "no-restricted-properties": ["error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "write", "srcdoc"]
          .map(property => ({property}))],
    },
  },
];
