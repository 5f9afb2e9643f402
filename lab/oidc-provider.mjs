// A real OpenID provider on loopback, with the device flow and WLCG's claims. Any name can log in.
//
//   node oidc-provider.mjs PORT CERTIFICATE KEY SECONDS     in a folder that has the npm package
//
// Access tokens last for SECONDS. Refresh tokens work only once. Every user is in the group /cms.
import { createPrivateKey, generateKeyPairSync } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { createRequire } from "node:module";

const installed = createRequire(`${process.cwd()}/`).resolve("oidc-provider");
const { default: Provider } = await import(installed);
const [port, certificate, key, seconds] = process.argv.slice(2);
// Node.js 18 can hang while it exports a key that it has just generated, so this reads it from PEM.
const options = { modulusLength: 2048, privateKeyEncoding: { type: "pkcs8", format: "pem" } };
const privateKey = createPrivateKey(generateKeyPairSync("rsa", options).privateKey);
const scope = "compute.create compute.read compute.modify compute.cancel";

const provider = new Provider(`https://localhost:${port}`, {
  clients: [
    {
      client_id: "gramway-cli",
      token_endpoint_auth_method: "none",
      grant_types: ["urn:ietf:params:oauth:grant-type:device_code", "refresh_token"],
      response_types: [],
      redirect_uris: [],
    },
  ],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  ttl: { AccessToken: Number(seconds) },
  features: {
    deviceFlow: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({ scope, audience, accessTokenFormat: "jwt" }),
    },
  },
  extraTokenClaims: () => ({ "wlcg.ver": "1.0", "wlcg.groups": ["/cms"] }),
});

const tls = { cert: readFileSync(certificate), key: readFileSync(key) };
createServer(tls, provider.callback()).listen(port, "127.0.0.1", () => console.log("ready"));
