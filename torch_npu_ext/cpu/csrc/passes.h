// A user waits for each new mod's build. The hot loops are vectorised and hoisted by hand, so these
// passes of gcc take a quarter of that time and find nothing. Before gcc 12 the pragma could also
// reset flags that the kernels rely on.

#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-vectorize", "no-tree-pre", "no-code-hoisting", "no-tree-vrp", "no-thread-jumps")
#pragma GCC optimize("no-gcse", "no-rerun-cse-after-loop", "no-ipa-cp", "no-ipa-sra", "no-ipa-icf")
#if defined(__x86_64__)  // which reorders instructions itself, unlike small Arm cores
#pragma GCC optimize("no-schedule-insns2")
#endif
#endif
