// The images that go with the next message: picked, pasted or dropped.

const tray = document.getElementById("tray");
const picker = document.getElementById("picker");

/** Empties the tray, and returns its images as data URLs. */
export function takeImages() {
  const urls = [...tray.querySelectorAll("img")].map((image) => image.src);
  tray.replaceChildren();
  return urls;
}

export function hasImages() {
  return tray.childElementCount > 0;
}

export function picture(url) {
  return Object.assign(document.createElement("img"), { src: url, alt: "Your image" });
}

export function offerImage(url) {
  const button = Object.assign(document.createElement("button"), { type: "button", title: "Remove this image" });
  button.ariaLabel = button.title;
  button.append(picture(url));
  button.addEventListener("click", () => button.remove());
  tray.append(button);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function offerFiles(files) {
  for (const file of files) {
    try {
      if (!file.type.startsWith("image/")) throw new Error("it is not an image");
      offerImage(await dataUrl(file));
    } catch (error) {
      document.getElementById("error").textContent = `${file.name} cannot be added: ${error.message}.`;
    }
  }
}

document.getElementById("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  offerFiles([...picker.files]);
  picker.value = "";
});
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
for (const name of ["paste", "drop"]) {
  document.addEventListener(name, (event) => {
    const transfer = event.clipboardData ?? event.dataTransfer;
    // Office programs put a picture of copied text beside the text itself.
    if (transfer.files.length === 0 || (name === "paste" && transfer.types.includes("text/rtf"))) return;
    event.preventDefault();
    offerFiles([...transfer.files]);
  });
}
