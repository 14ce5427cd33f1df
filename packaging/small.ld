/* For the static glibc build, which has to fit the size budget with 0.9 MB of C library in it. */
SECTIONS {
  /* This build aborts on a panic, but rustc emits unwind tables all the same. The C library's
     stay, because its unwinder aborts without its own. */
  /DISCARD/ : { *.rcgu.o(.eh_frame .gcc_except_table .gcc_except_table.*) }

  /* The kernel maps a file in large pieces, but never across segments. The second section is a
     segment for code that a client seldom or never runs, so that it is not the client's memory.
     The first keeps out of it what only shares a name with that code. */
  .text.shared : { *.rcgu.o(.text.*3cli* .text.*13drop_in_place*) }
  .text.server ALIGN(CONSTANT(MAXPAGESIZE)) + 2 * CONSTANT(MAXPAGESIZE) : {
    *.rcgu.o(.text.*15node_authorizer6server* .text.*6rustls6server* .text.*Authorizer* .text.*4kube5grant*
             .text.*3pki5issue* .text.*6client5tls12* .text.*5bcder6decode* .text.*9roxmltree9tokenizer*
             .text.*9roxmltree5parse* .text.*12backtrace_rs* .text.*5gimli4read*)
  }
} INSERT AFTER .fini;
