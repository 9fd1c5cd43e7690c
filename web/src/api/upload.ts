import { authorization, refusal, SERVICE } from "./client";
import type { StoredFile } from "./types";

/** Uses XMLHttpRequest, as `fetch` tells nothing of an upload's progress. */
export function upload(file: File, onProgress: (fraction: number) => void): Promise<StoredFile> {
  const form = new FormData();
  form.set("purpose", "fine-tune");
  form.set("file", file);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `${SERVICE}/v1/files`);
    request.setRequestHeader("Authorization", authorization());
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onloadend = () => {
      if (request.status === 200) resolve(request.response as StoredFile);
      else reject(refusal(request.status, request.response));
    };
    request.send(form);
  });
}
