fn main() -> std::process::ExitCode {
    slotcar::main()
}
