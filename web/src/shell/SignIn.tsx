import { useState, type SubmitEvent } from "react";
import { apiKey, keyRefused } from "../api/session";
import { useStore } from "../lib/store";
import { Field } from "../ui/Controls";
import { Problem } from "../ui/States";
import logo from "./logo.svg";

export function SignIn() {
  const [key, setKey] = useState("");
  const refused = useStore(keyRefused);
  const submit = (event: SubmitEvent) => {
    event.preventDefault();
    keyRefused.set(false);
    apiKey.set(key.trim());
  };
  const hint = (
    <>
      The first key is the server’s <code>LUTHIER_API_KEY</code>, or else the file <code>api_key</code> in its data
      folder.
    </>
  );
  return (
    <main className="sign-in">
      <title>Sign in · Luthier</title>
      <form className="card" onSubmit={submit}>
        <img src={logo} alt="" />
        <div>
          <h1>Luthier</h1>
          <p className="lead">Tune a language model on your own examples.</p>
        </div>
        {refused && <Problem error={new Error("That key is not valid. It may have been revoked.")} />}
        <Field label="API key" hint={hint}>
          {(control) => (
            <input
              {...control}
              type="password"
              autoComplete="off"
              required
              autoFocus
              value={key}
              onChange={(event) => setKey(event.target.value)}
            />
          )}
        </Field>
        <button className="button primary">Sign in</button>
      </form>
    </main>
  );
}
