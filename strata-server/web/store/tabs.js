// Messages to the page's other tabs.

/**
 * @template T
 * @param {string} topic
 * @param {(message: T) => void} hear
 * @returns {(message: T) => void} Tells every other tab.
 */
export function betweenTabs(topic, hear) {
  try {
    const channel = new BroadcastChannel(`strata.v2.${topic}`);
    channel.onmessage = ({ data }) => hear(data);
    return (message) => channel.postMessage(message);
  } catch {
    // A browser that blocks storage may block this too.
    return () => {};
  }
}
