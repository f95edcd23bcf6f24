//! The `unspool` command. It lives in the library, so that the Python wheel can hold it too.

fn main() -> std::process::ExitCode {
    unspool::for_bindings::command(std::env::args_os()).into()
}
