// What a person has typed or chosen for a model. It lasts until the browser's tab closes.

const inMemory = new Map();

/** One stored value, named by the model and the parts of `path`. */
export function stored(model, ...path) {
  const key = JSON.stringify([location.pathname, model.name, ...path]);
  return {
    get: () => (inMemory.has(key) ? inMemory.get(key) : JSON.parse(sessionStorage.getItem(key))),

    /** Returns whether the value will outlast a reload: the browser has room for a few MB. */
    set(value) {
      inMemory.set(key, value);
      try {
        sessionStorage.setItem(key, JSON.stringify(value));
        return true;
      } catch {
        sessionStorage.removeItem(key);
        return false;
      }
    },
  };
}
