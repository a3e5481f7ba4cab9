// What the block rules share. A rule gets markdown-it's `state`, and the range of lines that it may take.

// Without its indentation, and without the markers of the lists and quotes that it is in.
export const lineText = (state, line) =>
  state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);

export const isIndentedCode = (state, line) => state.sCount[line] - state.blkIndent >= 4;

// Adds an element whose text is read as inline Markdown, and gives its opening token.
export function pushTextBlock(state, type, tag, content) {
  const opening = state.push(`${type}_open`, tag, 1);
  Object.assign(state.push("inline", "", 0), { content, children: [] });
  state.push(`${type}_close`, tag, -1);
  return opening;
}
