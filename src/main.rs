fn main() -> std::process::ExitCode {
    node_authorizer::cli::main()
}
