// From a position in a node's text to a place in the document.

// The text node and the offset in it that have `index` characters of `root` before them.
export function placeAt(root, index) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); index -= node.length) {
    if (index < node.length) return [node, index];
  }
  return [root, root.childNodes.length];
}
