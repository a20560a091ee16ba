// Rewrites a cell's `import` and `export`, which code that the inspector runs cannot have. This is the
// body of a function of `session`, the inspector's, and returns the function that does it.
'use strict';
const IMPORT = /^import\s*(?:([^'";()]*?)\s*\bfrom\s*)?('[^'\n]*'|"[^"\n]*")(?:\s*(?:with|assert)\s*(\{[^}]*\}))?/;
const EXPORT_LIST = /^export\s*(?:\{[^}]*\}|\*(?:\s*as\s+\S+)?)(?:\s*from\s*(?:'[^'\n]*'|"[^"\n]*"))?/;
const EXPORT = /^export\s+(?:default\s+)?/;
const ANONYMOUS = /^(?:async\s+)?function\s*\*?\s*\(|^class\s*(?:\{|extends\b)|^\{/;

// Where V8 finds the source's first syntax error, or -1.
function firstError(source) {
  let details;
  const expression = `void async function () {\n${source}\n}`;
  session.post('Runtime.evaluate', { expression, objectGroup: 'cell' }, (_, outcome) => {
    details = outcome && outcome.exceptionDetails;
  });
  if (!details) return -1;
  const before = source.split(/(?<=\r\n|\r(?!\n)|[\n\u2028\u2029])/).slice(0, details.lineNumber - 1);
  return before.join('').length + details.columnNumber;
}

function declare(bindings = '', specifier, attributes) {
  const loaded = `await $mport(${specifier}${attributes ? `, { with: ${attributes} }` : ''})`;
  const plain = bindings.replace(/\/\/.*|\/\*[^]*?\*\//g, '').replace(/\s+/g, ' ');
  const [, first] = /^([^\s,{*]+)/.exec(plain) || [];
  const [, all] = /\*\s*as (\S+)/.exec(plain) || [];
  const [, named] = /\{(.*)\}/.exec(plain) || [];
  const patterns = [first && `{ default: ${first} }`, all, named && `{ ${named.replace(/ as /g, ': ')} }`];
  const declarations = patterns.filter(Boolean).map((pattern) => `${pattern} = ${loaded}`);
  return declarations.length > 0 ? `const ${declarations.join(', ')};` : `void ${loaded};`;
}

// The text at the start of `rest` that only a module may have, and what stands in for it.
function standIn(rest) {
  const statement = IMPORT.exec(rest);
  if (statement) return [statement[0], declare(...statement.slice(1))];
  const [list] = EXPORT_LIST.exec(rest) || [];
  if (list) return [list, ';'];
  const [keyword] = EXPORT.exec(rest) || [];
  return keyword && [keyword, ANONYMOUS.test(rest.slice(keyword.length)) ? ';void ' : ';'];
}

// V8 says where each statement is, so that text in strings and comments stays as it is.
function rewriteStatements(source) {
  for (let at; (at = firstError(source)) >= 0; ) {
    if (source.startsWith('import.meta', at - 'import.'.length)) {
      source = `${source.slice(0, at - 'import.'.length)}$mport.${source.slice(at)}`;
      continue;
    }
    const [old, replacement] = standIn(source.slice(at)) || [];
    if (!old) break;
    const lines = old.replace(/[^\n]/g, '');
    source = source.slice(0, at) + replacement + lines + source.slice(at + old.length);
  }
  return source;
}

// The word is the keyword, and not text or a method's name, wherever another reserved word in its
// place would not parse.
function rewriteCalls(source) {
  return source.replace(/\bimport(?=\s*\()/g, (word, at) => {
    const probe = `${source.slice(0, at)}enum${source.slice(at + word.length)}`;
    return firstError(probe) < 0 || firstError(source) >= 0 ? word : '$mport';
  });
}

return (source) => {
  const script = source.replace(/^\ufeff?#!/, '//');
  return /\b(?:import|export)\b/.test(script) ? rewriteCalls(rewriteStatements(script)) : script;
};
