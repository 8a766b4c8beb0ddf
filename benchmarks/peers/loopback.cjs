// Portkey has no option for the address to listen on, so this is loaded before it.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  this.keepAliveTimeout = 75_000; // as long as the others keep an idle connection
  const callbacks = rest.filter((argument) => typeof argument === "function");
  return listen.call(this, { port, host: "127.0.0.1", backlog: 8192 }, ...callbacks);
};
