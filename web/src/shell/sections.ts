import { Activity, BookOpen, Cpu, FileText, KeyRound, MessagesSquare } from "lucide-react";

/** `key` opens the section when it is pressed after `g`. */
export const SECTIONS = [
  { path: "/", name: "Jobs", icon: Activity, key: "j" },
  { path: "/playground", name: "Playground", icon: MessagesSquare, key: "p" },
  { path: "/files", name: "Files", icon: FileText, key: "f" },
  { path: "/workers", name: "Workers", icon: Cpu, key: "w" },
  { path: "/keys", name: "Keys", icon: KeyRound, key: "k" },
  { path: "/reference", name: "API", icon: BookOpen, key: "a" },
];
